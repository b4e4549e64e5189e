#pragma once

#include <algorithm>

#include "base/clock.h"

namespace convoy::membership {

/// A leaky bucket. Each action adds its cost in seconds, and the bucket drains in real time.
class RateLimit {
 public:
  /// Actions that cost up to `burst` in all need not wait.
  explicit RateLimit(Duration burst) : burst_(burst) {}

  void charge(Duration cost, TimePoint now) { empty_at_ = std::max(empty_at_, now) + cost; }

  /// The earliest time for the next action.
  [[nodiscard]] TimePoint allowed_at() const { return empty_at_ - burst_; }

 private:
  Duration burst_;
  TimePoint empty_at_;
};

}  // namespace convoy::membership
