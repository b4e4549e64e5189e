#pragma once

// Paddle's names that are no field of a Strategy.

#include <convoy/strategy.h>

#include <map>

namespace convoy::train {

/// From an older name to the field's.
const std::map<std::string, std::string>& older_names();

/// Paddle's settings that Convoy has no use for, each with its default as JSON.
const std::map<std::string, std::string>& unused_defaults();

/// Takes those of them that differ from their defaults, as JSON. One that means a switch sets it.
/// The others are refused, with what to do instead.
void apply_unused(std::map<std::string, std::string> given, Strategy& strategy);

}  // namespace convoy::train
