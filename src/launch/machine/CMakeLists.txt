convoy_component(launch_machine
  SOURCES cpus.cpp devices.cpp oom.cpp
  USES convoy_base)
