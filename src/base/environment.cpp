#include "base/environment.h"

#include <unistd.h>

#include <utility>

#include "base/error.h"

namespace convoy {

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto equals = text.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::optional<std::string> lookup(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  if (found == environment.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

std::optional<int> lookup_integer(const Environment& environment, const std::string& name) {
  const auto text = lookup(environment, name);
  if (!text) return std::nullopt;
  const auto value = parse_integer(*text);
  if (!value || !std::in_range<int>(*value)) {
    fail_invalid("the variable ", name, " must be a whole number, not '", *text, "'");
  }
  return static_cast<int>(*value);
}

}  // namespace convoy
