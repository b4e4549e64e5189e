if(CONVOY_PORTABLE)
  # Debian has no static Highway, and only the choice at run time needs the library.
  convoy_require(HEADER hwy/highway.h PACKAGE libhwy-dev)
  set(targets HWY_COMPILE_ONLY_STATIC)
else()
  convoy_require(HEADER hwy/highway.h LIBRARY hwy PACKAGE libhwy-dev)
  set(targets HWY_DISABLED_TARGETS=HWY_SSSE3)
endif()
convoy_component(ps
  SOURCES budget.cpp caller.cpp client.cpp client_state.cpp geo.cpp gradient_mean.cpp keys.cpp
          lineage.cpp parallel.cpp part.cpp protocol.cpp replayer.cpp request_log.cpp restoration.cpp
          role.cpp router.cpp rows.cpp saved_rows.cpp saves.cpp server.cpp server_connections.cpp
          server_link.cpp service.cpp sorted_rows.cpp spec.cpp table.cpp table_export.cpp table_registry.cpp
          table_registry_saves.cpp table_snapshot.cpp trainer_progress.cpp trainer_sync.cpp
  USES convoy_checkpoint convoy_telemetry ${CONVOY_hwy_LIBRARY})
# Or else position-independent code could not inline what a lookup calls for every key.
target_compile_options(convoy_ps PRIVATE -fno-semantic-interposition)
# Highway makes this file include itself, so it must be its own translation unit.
target_sources(convoy_ps PRIVATE kernels.cpp)
set_source_files_properties(kernels.cpp PROPERTIES
  COMPILE_DEFINITIONS ${targets} COMPILE_OPTIONS -ffp-contract=off)

if(CONVOY_TORCH)
  # For programs that want the client and no torch.
  add_library(convoy_ps_client SHARED $<TARGET_OBJECTS:convoy_ps>)
  add_library(Convoy::ps ALIAS convoy_ps_client)
  target_include_directories(convoy_ps_client INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(convoy_ps_client PRIVATE convoy_ps)
  set_target_properties(convoy_ps_client PROPERTIES
    LINKER_LANGUAGE CXX LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/site/convoy/lib)
  install(TARGETS convoy_ps_client DESTINATION convoy/lib COMPONENT python)
endif()
