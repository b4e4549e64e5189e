convoy_component(telemetry
  SOURCES cause.cpp event_log.cpp gauges.cpp history.cpp lines.cpp progress.cpp time_accounting.cpp
  USES convoy_net convoy_protocol)
