convoy_require(HEADER gmock/gmock.h PACKAGE "libgtest-dev libgmock-dev")
find_package(GTest REQUIRED)
include(GoogleTest)

function(convoy_tests name)
  cmake_parse_arguments(arg "" "LABEL" "SOURCES;USES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main)
  # GoogleTest's macros take most of the time to compile, and need no speed.
  target_compile_options(${name} PRIVATE -O0)
  convoy_compile_by_folder(${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120
                       PROPERTIES LABELS ${arg_LABEL})
endfunction()

# It takes the one threaded file of the launcher, so that the TSan build need not compile the rest.
convoy_tests(threaded_tests LABEL threaded
  SOURCES unit/group_test.cpp unit/network_disk_test.cpp unit/saver_test.cpp unit/writer_test.cpp
          ../src/launch/output/writer.cpp
  USES convoy_checkpoint convoy_collective)
convoy_tests(ps_tests LABEL threaded
  SOURCES ps/live_saves_test.cpp ps/modes_test.cpp ps/replay_test.cpp ps/saves_test.cpp
          ps/table_test.cpp ps/wire_test.cpp
  USES convoy_ps)
target_compile_definitions(ps_tests PRIVATE CONVOY_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_dependencies(threaded_tests ps_tests)
convoy_tests(pure_tests LABEL pure
  SOURCES unit/checkpoint_crash_test.cpp unit/connection_test.cpp unit/events_test.cpp
          unit/evidence_test.cpp
          unit/group_death_test.cpp unit/machine_test.cpp unit/recovery_test.cpp unit/reduce_test.cpp 
          unit/roster_plan_test.cpp unit/stacks_test.cpp
          unit/steps_plan_test.cpp unit/text_test.cpp ../src/train/data/data_plan.cpp
  USES convoy_collective convoy_launch)
convoy_tests(store_tests LABEL store
  SOURCES unit/etcd_test.cpp unit/store_test.cpp
  USES convoy_store)

add_library(simulation STATIC simulation/fake_store.cpp simulation/training_world.cpp
                              simulation/world.cpp)
target_include_directories(simulation PUBLIC .)
target_link_libraries(simulation PUBLIC convoy_recovery)
convoy_tests(simulation_tests LABEL simulation
  SOURCES simulation/membership_test.cpp simulation/recovery_test.cpp
  USES simulation)
if(CONVOY_SANITIZE)
  target_compile_definitions(simulation_tests PRIVATE CONVOY_SEEDS=100)
else()
  target_compile_definitions(simulation_tests PRIVATE CONVOY_SEEDS=10000)
endif()
add_custom_target(unit_tests DEPENDS threaded_tests pure_tests store_tests simulation_tests)

# The Python suite holds every back end to Storage's contract through this program.
add_executable(storage_tool storage_tool.cpp)
target_link_libraries(storage_tool PRIVATE convoy_fs)

if(CONVOY_TORCH)
  convoy_tests(train_tests LABEL train
    SOURCES train/parity_test.cpp train/ps_test.cpp train/spawn_test.cpp train/state_test.cpp
            train/steps_test.cpp train/strategy_test.cpp
    USES Convoy::convoy mnist_idx)
  convoy_tests(compat_tests LABEL train SOURCES train/compat_test.cpp USES convoy_train_compat)
  add_subdirectory(accelerator)
  add_executable(plain_client plain_client.cpp)
  target_link_libraries(plain_client PRIVATE Convoy::ps)
  # The C++ twin of tests/python/steady.py.
  add_executable(steady train/steady.cpp)
  target_link_libraries(steady PRIVATE Convoy::convoy)
  target_compile_options(steady PRIVATE -O0)
endif()

# Each fuzz target runs briefly, from a fixed seed, as a test. To search for longer, run it by hand.
# Without libFuzzer it is only compiled, which keeps it under clang-tidy.
add_custom_target(fuzzers)
foreach(name checkpoint node_list ps wire)
  if(CONVOY_FUZZ)
    add_executable(fuzz_${name} fuzz/${name}.cpp)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} -seed=1 -runs=30000 -max_len=512
                                       -max_total_time=15)
  else()
    add_library(fuzz_${name} OBJECT EXCLUDE_FROM_ALL fuzz/${name}.cpp)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE convoy_launch convoy_ps)
endforeach()
