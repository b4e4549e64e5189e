convoy_require(HEADER nlohmann/json.hpp PACKAGE nlohmann-json3-dev)
convoy_component(events
  SOURCES cause.cpp channel.cpp gauges.cpp history.cpp journal.cpp ledger.cpp lines.cpp progress.cpp
  USES convoy_net)
