#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "membership/policy.h"

namespace convoy::recovery {

/// Counts the failures in a row between which there was no progress.
struct Streak {
  int add(std::int64_t progress) {
    return count = std::exchange(at, progress) == progress ? count + 1 : 1;
  }
  int count = 0;
  std::int64_t at = -1;
};

/// To replace one process costs one restart of the job's budget, as a restart of all workers does.
class RestartBudget {
 public:
  enum class Verdict : std::uint8_t { kReplace, kNoProgress, kSpent };

  explicit RestartBudget(const membership::Policy& policy)
      : is_default_(policy.restarts_are_default), limit_(policy.max_restarts) {}

  /// Takes the job's figures from its leader.
  void follow(int restarts, int limit) {
    restarts_ = std::max(restarts_, restarts);
    limit_ = limit;
  }

  /// `failures` belongs to the failed process's slot, and `progress` grows as the job goes on.
  Verdict charge(Streak& failures, std::int64_t progress) {
    if (is_default_ && failures.add(progress) >= membership::kMaxFailuresWithoutProgress)
      return Verdict::kNoProgress;
    if (!is_default_ && restarts_ >= limit_) return Verdict::kSpent;
    ++restarts_;
    return Verdict::kReplace;
  }

  /// The job's count, including replacements that the leader does not know of yet.
  [[nodiscard]] int restarts() const { return restarts_; }

 private:
  bool is_default_;
  int limit_;
  int restarts_ = 0;
};

}  // namespace convoy::recovery
