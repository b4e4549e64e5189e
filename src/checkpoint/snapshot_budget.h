#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "base/clock.h"

namespace convoy::checkpoint {

/// Says when the next snapshot is due, so that snapshots take a given share of the time.
class SnapshotBudget {
 public:
  /// With a share of 0, none is ever due.
  explicit SnapshotBudget(double share) : share_(share) {}

  [[nodiscard]] bool is_due(TimePoint now) const { return share_ > 0 && now >= due_at_; }

  /// Notes for how long a snapshot has stopped the loop.
  void note_snapshot(TimePoint start, TimePoint end) {
    costs_.push_back(end - start);
    if (costs_.size() > kCostsKept) costs_.pop_front();
    // The median, since a first snapshot is slow, and so is one that meets a garbage collection.
    std::vector<Duration> sorted(costs_.begin(), costs_.end());
    std::ranges::sort(sorted);
    const double seconds = std::chrono::duration<double>(sorted[(sorted.size() - 1) / 2]).count();
    const Duration gap = from_seconds(std::min(seconds / share_, kLongestGapSeconds));
    // A snapshot has to wait for the end of a step. The next one makes up for that wait.
    due_at_ = std::max(due_at_, start - gap) + gap;
  }

  /// Adds to the last snapshot's cost the time that the next step has waited for its copy.
  void note_wait(Duration wait) { costs_.back() += wait; }

 private:
  static constexpr std::size_t kCostsKept = 5;
  static constexpr double kLongestGapSeconds = 1e6;

  double share_;
  std::deque<Duration> costs_{0s};
  TimePoint due_at_;
};

}  // namespace convoy::checkpoint
