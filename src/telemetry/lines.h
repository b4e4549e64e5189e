#pragma once

// A History as JSON Lines.

#include <functional>

#include "telemetry/history.h"

namespace convoy::telemetry {

inline constexpr int kFormatVersion = 1;

/// Each returns one line, including its newline.
std::string line_of(const Launch& launch);
std::string line_of(const Sample& sample);
std::string line_of(const Values& values);
std::string line_of(const Note& note);

/// In the order of time.
std::string lines_of(const History& history);

/// Returns a history for each `launch` line in `text`. Skips a last line that was cut off, and
/// calls `warn` once if other lines are unusable. Throws on a later version of the format.
std::vector<History> read_lines(std::string_view text,
                                const std::function<void(const std::string&)>& warn);

}  // namespace convoy::telemetry
