set(parts compat comm state reduce embedding optim data session)
foreach(folder ${parts})
  add_subdirectory(${folder})
endforeach()
list(TRANSFORM parts PREPEND convoy_train_)

add_library(convoy SHARED ../fs/file_system.cpp)
add_library(Convoy::convoy ALIAS convoy)
target_include_directories(convoy PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(convoy PUBLIC Convoy::torch PRIVATE ${parts} convoy_libtorch ${CMAKE_DL_LIBS})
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
  add_library(convoy_nccl MODULE comm/nccl.cpp)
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
