convoy_component(launch_snapshots
  SOURCES mirror_sender.cpp snapshot_cache.cpp snapshot_server.cpp
  USES convoy_checkpoint convoy_launch_process convoy_recovery)
