convoy_component(launch_supervise
  SOURCES fork_server.cpp health_check.cpp live_workers.cpp snapshot_cache.cpp supervisor.cpp
          unused_flags.cpp watchdog.cpp
  USES convoy_checkpoint convoy_launch_record convoy_recovery)
