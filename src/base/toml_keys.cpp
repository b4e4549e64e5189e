#include "base/toml_keys.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace convoy {
namespace {

constexpr int kMaxKeyParts = 16;

/// The position just past the string whose opening quote is at `start`.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  const char quote = text[start];
  const bool is_multiline = text.substr(start, 3) == std::string(3, quote);
  const std::string delimiter(is_multiline ? 3 : 1, quote);
  std::size_t at = start + delimiter.size();
  while (at < text.size() && !text.substr(at).starts_with(delimiter))
    at += quote == '"' && text[at] == '\\' ? 2 : 1;
  // A multi-line string may have quotes of its own right before its delimiter.
  return is_multiline ? text.find_first_not_of(quote, at) : at + 1;
}

}  // namespace

void check_toml_key_depth(std::string_view text) {
  // Outside strings and comments only a key can have several dots. A number or a time has one.
  int parts = 1;
  for (std::size_t at = 0; at < text.size();) {
    const char next = text[at];
    if (next == '=' || next == ',' || next == '\n') parts = 1;
    if (next == '.' && ++parts > kMaxKeyParts) {
      fail_invalid("line ", std::ranges::count(text.substr(0, at), '\n') + 1,
                   " has a key of more than ", kMaxKeyParts, " dotted parts");
    }
    if (next == '"' || next == '\'') {
      at = end_of_string(text, at);
    } else {
      at = next == '#' ? text.find('\n', at) : at + 1;
    }
  }
}

}  // namespace convoy
