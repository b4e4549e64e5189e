convoy_component(base SOURCES clock.cpp environment.cpp fd.cpp interrupt.cpp local_socket.cpp
                              system.cpp text.cpp
                 USES Threads::Threads)
