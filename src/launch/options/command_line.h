#pragma once

// Splits a command line into flags and other words, for every command of `convoy`.

#include <functional>
#include <optional>

#include "launch/options/flags.h"

namespace convoy::launch {

enum class FlagsStand : std::uint8_t { kFirst, kAnywhere };

struct GivenFlag {
  std::string typed;                 ///< With its dashes, and without its value.
  std::optional<std::string> value;  ///< Nothing for a switch that stands alone.

  [[nodiscard]] bool is_long() const { return typed.starts_with("--"); }
  [[nodiscard]] std::string spelling() const { return typed.substr(is_long() ? 2 : 1); }
};

struct CommandLine {
  std::vector<GivenFlag> flags;
  std::vector<std::string> positional;
};

/// `kind_of` says whether a flag takes a value, and throws for one that the command lacks.
CommandLine split_command_line(std::span<const std::string> words, FlagsStand where,
                               const std::function<Flag::Kind(const GivenFlag&)>& kind_of);

std::optional<bool> parse_boolean(std::string_view text);

}  // namespace convoy::launch
