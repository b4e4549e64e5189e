convoy_component(launch_process
  SOURCES descendants.cpp reaper.cpp reaper_process.cpp worker.cpp
  USES convoy_launch_output)
