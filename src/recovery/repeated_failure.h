#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace convoy::recovery {

/// Notices a snapshot that makes its restart fail, as one with a NaN does: the workers have resumed
/// from a snapshot, and raise an error without getting further than the workers before them.
class RepeatedFailure {
 public:
  /// New workers are about to load. Further calls count only after a worker has ended.
  void note_resume(bool is_from_snapshot) {
    if (!std::exchange(has_seen_end_, false)) return;
    is_from_snapshot_ = is_from_snapshot;
    is_at_failing_step_ = false;
    reached_before_ = std::exchange(reached_, 0);
  }

  /// Returns whether the next restart should pass over the snapshots.
  bool note_end(std::int64_t steps, bool is_own_error) {
    has_seen_end_ = true;
    reached_ = std::max(reached_, steps);
    const bool is_repeated =
        is_own_error && steps <= reached_before_ && std::exchange(is_from_snapshot_, false);
    if (is_repeated) failing_step_ = reached_before_;
    is_at_failing_step_ |= is_own_error && (is_repeated || steps == failing_step_);
    return is_repeated;
  }

  /// Whether the last workers have failed where a restart from a snapshot is known to fail too.
  [[nodiscard]] bool is_at_failing_step() const { return is_at_failing_step_; }

 private:
  bool has_seen_end_ = false;
  bool is_from_snapshot_ = false;
  bool is_at_failing_step_ = false;
  std::int64_t failing_step_ = -1;
  std::int64_t reached_before_ = 0;
  std::int64_t reached_ = 0;
};

}  // namespace convoy::recovery
