# Headers only: torch exports Gloo's symbols itself, and Debian's library would clash with them.
convoy_require(HEADER gloo/algorithm.h PACKAGE libgloo-dev)
convoy_component(train_comm WITH_TORCH
  SOURCES backend.cpp communicator.cpp communicator_setup.cpp connections.cpp
          device_backends.cpp device_collectives.cpp gloo.cpp group_membership.cpp join.cpp
          placement.cpp process_group.cpp streams.cpp work_queue.cpp
  USES convoy_collective convoy_ps convoy_train_compat)
set_source_files_properties(gloo.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)
