convoy_component(launch_output
  SOURCES console.cpp logs.cpp relay.cpp screen.cpp secrets.cpp writer.cpp
  USES convoy_launch_plan convoy_telemetry)
