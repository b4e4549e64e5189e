convoy_component(recovery
  SOURCES recovery_plan.cpp step_decision.cpp worker_pool.cpp
  USES convoy_membership convoy_protocol)
