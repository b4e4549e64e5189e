foreach(folder machine spec options plan output process inspect record snapshots supervise cluster)
  add_subdirectory(${folder})
endforeach()

convoy_component(launch
  SOURCES dry_run.cpp hook_events.cpp launcher.cpp operations.cpp
  USES convoy_launch_cluster convoy_launch_options convoy_launch_supervise)

add_subdirectory(ssh)
