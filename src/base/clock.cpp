#include "base/clock.h"

#include <algorithm>
#include <array>
#include <cstdio>

namespace convoy {

Duration from_seconds(double seconds) {
  constexpr double kThirtyYears = 1e9;  // Keeps `now + duration` from overflowing.
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(seconds, kThirtyYears)));
}

std::string seconds_text(Duration duration) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g s", std::chrono::duration<double>(duration).count());
  return text.data();
}

std::int64_t wall_microseconds() {
  return std::chrono::duration_cast<std::chrono::microseconds>(
             std::chrono::system_clock::now().time_since_epoch())
      .count();
}

}  // namespace convoy
