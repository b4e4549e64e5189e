#include "events/channel.h"

#include <nlohmann/json.hpp>

#include "base/environment.h"
#include "base/local_socket.h"

namespace convoy::events {
namespace {
constexpr int kVersion = 1;
}

std::string encode(const Event& event) {
  nlohmann::json fields = nlohmann::json::object();
  for (const auto& [name, value] : event.fields) {
    fields[name] = value.substr(value.size() - std::min(value.size(), kMaxFieldBytes));
  }
  const nlohmann::json message{{"version", kVersion}, {"type", event.type}, {"fields", fields}};
  return message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Event> decode(std::string_view message) {
  try {
    const auto parsed = nlohmann::json::parse(message);
    if (parsed.at("version") != kVersion) return std::nullopt;
    return Event{parsed.at("type"), parsed.at("fields")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

bool report(const Event& event) {
  const auto name = lookup(current_environment(), kChannelVariable);
  if (!name) return false;
  const Fd socket = connect_local(*name);
  return socket && send_local(socket.get(), encode(event));
}

}  // namespace convoy::events
