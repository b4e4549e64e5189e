#pragma once

// Writes JSON, and reads the messages of Convoy's own processes. checkpoint/json.h reads files.

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace convoy {

/// Bytes that are not UTF-8 are replaced.
inline std::string json_text(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Returns nothing if the text is no JSON of that type.
template <typename Value>
std::optional<Value> parse_json(std::string_view text) {
  try {
    return nlohmann::json::parse(text).get<Value>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace convoy
