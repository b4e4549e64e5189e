#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace convoy {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

Duration from_seconds(double seconds);

/// "0.25 s", "600 s".
std::string seconds_text(Duration duration);

/// Microseconds since 1970, for stamps that other machines and people read.
std::int64_t wall_microseconds();

}  // namespace convoy
