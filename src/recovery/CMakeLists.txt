convoy_component(recovery
  SOURCES lone_replacement.cpp recovery_plan.cpp step_decision.cpp worker_pool.cpp
  USES convoy_membership convoy_protocol)
