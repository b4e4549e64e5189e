convoy_require(HEADER boost/beast.hpp PACKAGE "libboost1.81-dev (or libboost-dev)")
if(CONVOY_STATIC_OPENSSL)
  set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
endif()
convoy_require(HEADER openssl/hmac.h LIBRARY crypto PACKAGE libssl-dev)
convoy_require(HEADER openssl/ssl.h LIBRARY ssl PACKAGE libssl-dev)
convoy_component(net SOURCES address.cpp connection.cpp framing.cpp http.cpp loop.cpp ports.cpp
                             stream.cpp stream_server.cpp tcp.cpp
                 USES convoy_base ${CONVOY_ssl_LIBRARY} ${CONVOY_crypto_LIBRARY} ${CMAKE_DL_LIBS})
if(CONVOY_STATIC_OPENSSL OR CONVOY_PORTABLE)
  target_sources(convoy_net PRIVATE system_authorities.cpp)
  target_link_options(convoy_net INTERFACE
    -Wl,--wrap=X509_get_default_cert_file,--undefined=__wrap_X509_get_default_cert_file)
endif()
