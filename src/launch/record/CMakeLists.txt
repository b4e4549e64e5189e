convoy_component(launch_record
  SOURCES recorder.cpp recovery_clock.cpp slot_accounting.cpp
  USES convoy_launch_process convoy_report)
