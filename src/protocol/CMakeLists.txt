convoy_require(HEADER nlohmann/json.hpp PACKAGE nlohmann-json3-dev)
convoy_component(protocol
  SOURCES channel.cpp messages.cpp process_spec.cpp
  USES convoy_base)
