#pragma once

// JSON from files, which may be damaged in any way.

#include <string_view>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/piece.h"

namespace convoy::checkpoint {

using Json = nlohmann::json;

/// Copying or printing a JSON value recurses, so its depth needs a limit.
inline constexpr int kMaxJsonDepth = 256;

/// Parses `text` and returns what `read` makes of it. Any fault of the JSON is thrown as Damage.
template <typename Read>
auto read_json(std::string_view text, const char* what, const Read& read) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (letter == '\\') ++at;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kMaxJsonDepth) {
      throw Damage(concat(what, " is nested more than ", kMaxJsonDepth, " deep"));
    }
  }
  try {
    return read(Json::parse(text));
  } catch (const Json::exception& error) {
    throw Damage(concat(what, " is malformed: ", std::string_view(error.what()).substr(0, 200)));
  }
}

/// The library would also convert a fraction, with undefined behaviour where that is too large.
inline std::int64_t integer_of(const Json& value) {
  if (!value.is_number_integer()) throw Damage("a number that should be whole is not");
  return value.get<std::int64_t>();
}

inline Shape shape_of(const Json& value) {
  Shape shape;
  for (const Json& extent : value.get_ref<const Json::array_t&>())
    shape.push_back(integer_of(extent));
  return shape;
}

}  // namespace convoy::checkpoint
