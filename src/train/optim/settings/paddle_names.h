#pragma once

// Paddle's names that are no field of a Strategy.

#include <convoy/strategy.h>

#include <map>

namespace convoy::train {

/// Maps each older name to the field's present name.
const std::map<std::string, std::string>& older_names();

/// Paddle's settings that Convoy has no use for, each with its default as JSON.
const std::map<std::string, std::string>& unused_defaults();

/// `given` holds the unused settings that differ from their defaults, as JSON. A setting that is
/// equivalent to a switch turns that switch on. An unsupported one throws, saying what to do
/// instead.
void apply_unused(std::map<std::string, std::string> given, Strategy& strategy);

}  // namespace convoy::train
