#pragma once

// A History as JSON Lines.

#include <functional>

#include "telemetry/history.h"

namespace convoy::telemetry {

inline constexpr int kFormatVersion = 1;

/// Each is one line, with its end.
std::string line_of(const Launch& launch);
std::string line_of(const Sample& sample);
std::string line_of(const Values& values);
std::string line_of(const Note& note);

/// In the order of time.
std::string lines_of(const History& history);

/// A history for each `launch` line in `text`. Passes over a last line that was cut off, and tells
/// `warn` once of other lines that it cannot use. Throws on a later version of the format.
std::vector<History> read_lines(std::string_view text,
                                const std::function<void(const std::string&)>& warn);

}  // namespace convoy::telemetry
