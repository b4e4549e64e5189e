#include "protocol/channel.h"

#include <nlohmann/json.hpp>

#include "base/environment.h"
#include "base/local_socket.h"
#include "base/text.h"

namespace convoy::protocol {
namespace {
constexpr int kVersion = 1;
}

std::string Event::text(const std::string& name) const {
  const auto found = fields.find(name);
  return found == fields.end() ? "" : found->second;
}

std::int64_t Event::integer(const std::string& name) const {
  return parse_integer(text(name)).value_or(0);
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

bool report(const Event& event, const std::vector<int>& descriptors) {
  return static_cast<bool>(ask(event, descriptors));
}

Fd ask(const Event& event, const std::vector<int>& descriptors) {
  const auto name = lookup(current_environment(), kChannelVariable);
  Fd socket = name ? connect_local(*name) : Fd();
  return socket && send_local(socket.get(), encode(event), descriptors) ? std::move(socket) : Fd();
}

}  // namespace convoy::protocol
