convoy_component(store SOURCES local_store.cpp protocol.cpp remote_store.cpp server.cpp table.cpp
                 USES convoy_net)
