convoy_component(fs SOURCES disk.cpp local.cpp location.cpp storage.cpp USES convoy_net)
