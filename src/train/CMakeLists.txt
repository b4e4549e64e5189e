# Headers only: torch exports Gloo's symbols itself, and Debian's library would clash with them.
convoy_require(HEADER gloo/algorithm.h PACKAGE libgloo-dev)

add_library(convoy SHARED
  backend/backend.cpp backend/gloo.cpp backend/group_status.cpp backend/process_group.cpp
  backend/team.cpp backend/work_queue.cpp
  job/cpp_checkpoints.cpp job/cpp_steps.cpp job/job.cpp job/join.cpp job/placement.cpp job/spawn.cpp
  parallel/autograd_hooks.cpp parallel/bucket_plan.cpp parallel/buckets.cpp parallel/cpp_front.cpp
  parallel/buffer_broadcast.cpp parallel/exchange.cpp parallel/gradient_loan.cpp
  parallel/optimizer_reduction.cpp parallel/reducer.cpp parallel/replica.cpp
  ps/dense_mirror.cpp ps/module_saves.cpp ps/modules.cpp ps/session.cpp ps/shrink_log.cpp
  ps/table_saves.cpp
  state/captured.cpp state/checkpoints.cpp state/cpp_libtorch.cpp state/cpp_optimizer_state.cpp
  state/cpp_parameters.cpp state/stored.cpp
  state/cpp_state.cpp state/epoch_loop.cpp state/launcher_link.cpp state/position.cpp state/random.cpp
  state/loader_signals.cpp
  state/save_policy.cpp state/stand_ins.cpp state/stop_signals.cpp state/team_peers.cpp
  steps/data_plan.cpp steps/gradient_sum.cpp steps/loader_processes.cpp steps/lobby.cpp
  steps/memory_link.cpp steps/network_link.cpp steps/replica_state.cpp steps/step_buffers.cpp
  steps/step_loop.cpp steps/transfer.cpp
  strategy/amp.cpp strategy/cpp_batch_norm.cpp strategy/cpp_optimizer.cpp strategy/cpp_recompute.cpp
  strategy/dgc.cpp strategy/gradient_merge.cpp strategy/lamb.cpp strategy/lars.cpp
  strategy/local_sgd.cpp strategy/sharding.cpp strategy/stepper.cpp strategy/sync_batch_norm.cpp
  strategy/tensors.cpp
  strategy/settings/fields.cpp strategy/settings/file.cpp strategy/settings/paddle_names.cpp
  strategy/settings/rules.cpp)
convoy_compile_by_folder(convoy)
# The loops over data are in torch and in the other components. This code only calls them.
target_compile_options(convoy PRIVATE $<$<CONFIG:Release>:-O1>)
add_library(Convoy::convoy ALIAS convoy)
target_include_directories(convoy PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(convoy PUBLIC Convoy::torch
                             PRIVATE convoy_checkpoint convoy_collective convoy_events convoy_fs
                                     convoy_ps ${CMAKE_DL_LIBS})
set_source_files_properties(backend/gloo.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)
target_sources(convoy PRIVATE ../fs/file_system.cpp)
set(libraries convoy)

# PyPI's torch brings most of these headers, and `pip install 'cuda-toolkit[cccl,crt]'` the rest.
file(GLOB wheel_includes ${CONVOY_TORCH_DIR}/../nvidia/*/include)
set(cuda_includes "")
foreach(header cuda_runtime.h cublas_v2.h cusparse.h cusolverDn.h nccl.h crt/host_config.h
               nv/target)
  string(MAKE_C_IDENTIFIER "${header}" id)
  find_path(CONVOY_${id}_DIR ${header} HINTS ${wheel_includes}
            PATHS $ENV{CUDA_HOME}/include /usr/local/cuda/include PATH_SUFFIXES cccl)
  list(APPEND cuda_includes ${CONVOY_${id}_DIR})
endforeach()
if(EXISTS ${CONVOY_TORCH_DIR}/lib/libtorch_cuda.so AND NOT cuda_includes MATCHES NOTFOUND)
  add_library(convoy_nccl MODULE backend/nccl.cpp)
  target_compile_definitions(convoy_nccl PRIVATE USE_C10D_NCCL)
  target_include_directories(convoy_nccl SYSTEM PRIVATE ${cuda_includes})
  target_link_libraries(convoy_nccl PRIVATE convoy_base Convoy::torch
                        ${CONVOY_TORCH_DIR}/lib/libtorch_cuda.so
                        ${CONVOY_TORCH_DIR}/lib/libc10_cuda.so)
  list(APPEND libraries convoy_nccl)
else()
  message(STATUS "No CUDA build of torch, or no CUDA headers: C++ programs get no NCCL")
endif()

set_target_properties(${libraries} PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CONVOY_PACKAGE_DIR}/lib
  BUILD_RPATH "$ORIGIN"
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")
install(TARGETS ${libraries} DESTINATION convoy/lib COMPONENT python)
