convoy_component(store SOURCES etcd_gateway.cpp etcd_store.cpp local_store.cpp protocol.cpp
                               remote_store.cpp server.cpp table.cpp
                 USES convoy_net)
