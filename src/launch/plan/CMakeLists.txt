convoy_component(launch_plan
  SOURCES team_plan.cpp worker_plan.cpp
  USES convoy_launch_spec convoy_protocol)
