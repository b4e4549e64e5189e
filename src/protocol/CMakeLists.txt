convoy_require(HEADER nlohmann/json.hpp PACKAGE nlohmann-json3-dev)
convoy_component(protocol
  SOURCES channel.cpp
  USES convoy_base)
