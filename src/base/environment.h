#pragma once

#include <map>
#include <optional>
#include <string>

namespace convoy {

using Environment = std::map<std::string, std::string>;

Environment current_environment();

/// A variable's value. An empty one counts as unset, as it does in job scripts.
std::optional<std::string> lookup(const Environment& environment, const std::string& name);

/// Like `lookup`. Throws, naming the variable, unless it holds a whole number.
std::optional<int> lookup_integer(const Environment& environment, const std::string& name);

}  // namespace convoy
