#pragma once

#include <map>
#include <string>

#include "membership/records.h"
#include "recovery/restart_budget.h"

namespace convoy::recovery {

/// Decides whether a failed process of a job with parameter servers is replaced alone, while the
/// others go on. Otherwise all restart. It is pure, and serves one attempt on one node. A process's
/// label names its slot.
class LoneReplacement {
 public:
  LoneReplacement(const membership::Policy& policy, const membership::JobState& state);

  /// A process says whether it could be replaced from now on. A yes also counts as progress.
  void note_offer(const std::string& label, bool is_replaceable);
  /// `has_any_finished`: a trainer has succeeded, and has taken its log of requests with it.
  bool replaces(const std::string& label, const membership::Failure& failure,
                bool has_any_finished);

 private:
  struct Slot {
    bool is_replaceable = false;
    std::int64_t offers = 0;
    Streak failures;
  };

  RestartBudget budget_;
  std::map<std::string, Slot> slots_;
};

}  // namespace convoy::recovery
