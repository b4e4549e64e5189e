convoy_component(membership
  SOURCES coordinator.cpp leadership.cpp node.cpp records.cpp registration.cpp restart_policy.cpp
          roster_plan.cpp
  USES convoy_base)
