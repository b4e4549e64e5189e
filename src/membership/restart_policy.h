#pragma once

// What follows once a roster has stopped: a regrouping, a restart, or the job's end.

#include "membership/policy.h"
#include "membership/records.h"

namespace convoy::membership {

/// The members of a roster that have left or are missing.
struct Losses {
  std::vector<std::string> texts;
  int exit_code = 1;
  bool is_sudden = false;  ///< Some member has vanished, and has not left in order.
  bool doubtful = false;   ///< A member is missing, but that cannot be trusted yet.
};

void enter(JobState& state, Phase phase, const std::string& reason);
void finish(JobState& state, int exit_code, const std::string& reason);

/// Has every node print `announcement`.
void announce(JobState& state, const std::string& announcement);

/// Finishes, and has every node say why.
void fail_job(JobState& state, int exit_code, const std::string& reason);

/// Moves a state out of kStopping, according to its failure and the losses. Returns whether it
/// grants a relaunch, which does not count against the limit on restarts.
bool decide_after_stop(JobState& state, const Losses& losses, const Policy& policy);

/// Whether `decide_after_stop` will end the job for this state in kStopping, if no node is lost
/// meanwhile.
bool is_bound_to_fail(JobState state, const Policy& policy);

}  // namespace convoy::membership
