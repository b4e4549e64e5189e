convoy_component(train_state WITH_TORCH
  SOURCES captured.cpp checkpoint_peers.cpp checkpoints.cpp device_reader.cpp launcher_reports.cpp
          overlapped_copy.cpp position.cpp random.cpp save_overrides.cpp save_policy.cpp
          stop_signals.cpp stored.cpp
  USES convoy_train_comm)
