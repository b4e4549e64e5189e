convoy_require(HEADER toml++/toml.h PACKAGE libtomlplusplus-dev)
convoy_component(launch
  SOURCES dry_run.cpp launcher.cpp
          cluster/codec.cpp cluster/control.cpp cluster/meeting_point.cpp cluster/status.cpp
          cluster/store_link.cpp
          live/crew.cpp live/team_plan.cpp live/warm_template.cpp live/watchdog.cpp
          machine/cpus.cpp machine/devices.cpp machine/oom.cpp
          options/config_file.cpp options/describe.cpp options/describe_logs.cpp
          options/describe_nodes.cpp options/describe_recovery.cpp options/describe_store.cpp
          options/describe_workers.cpp options/empty_values.cpp options/flags.cpp options/help.cpp
          options/hosts.cpp options/node_list.cpp options/programs.cpp options/settings.cpp
          output/console.cpp output/logs.cpp output/relay.cpp output/screen.cpp output/secrets.cpp
          output/writer.cpp
          process/descendants.cpp process/guardian.cpp process/guardian_process.cpp
          process/health_check.cpp process/supervisor.cpp process/unused_flags.cpp process/worker.cpp
          process/worker_plan.cpp
          record/recorder.cpp record/time_sheet.cpp
          snapshots/keeper.cpp
  USES convoy_checkpoint convoy_events convoy_membership convoy_report convoy_store)
