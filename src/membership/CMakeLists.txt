convoy_component(membership SOURCES coordinator.cpp leadership.cpp node.cpp records.cpp
                                    registration.cpp seating.cpp verdict.cpp
                 USES convoy_base)
