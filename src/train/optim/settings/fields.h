#pragma once

// A strategy's fields by name: their types, their ranges, and their form as JSON.

#include <convoy/strategy.h>

#include <map>

namespace convoy::train {

/// From a JSON object, which may use Paddle's older names. Throws, naming the field.
Strategy parse_strategy(const std::string& text);
std::string strategy_json(const Strategy& strategy);

/// Each field's value as JSON, by names such as "amp_configs.dtype".
std::map<std::string, std::string> strategy_values(const Strategy& strategy);

void check_ranges(const Strategy& strategy);

/// Throws, with a suggestion, unless `name` may stand at the top of a strategy.
void check_strategy_key(const std::string& name);

}  // namespace convoy::train
