#pragma once

// What follows once a roster has stopped: a regrouping, a restart, or the job's end.

#include "membership/policy.h"
#include "membership/records.h"

namespace convoy::membership {

/// The members of a roster that have left or are missing.
struct Losses {
  std::vector<std::string> texts;
  int exit_code = 1;
  bool doubtful = false;  ///< A member is missing, but that cannot be trusted yet.
};

void enter(JobState& state, Phase phase, const std::string& reason);
void finish(JobState& state, int exit_code, const std::string& reason);

/// Has every node print `announcement`.
void announce(JobState& state, const std::string& announcement);

/// Finishes, and has every node say why.
void fail_job(JobState& state, int exit_code, const std::string& reason);

/// Takes a state out of kStopping, by its failure and the losses. Returns whether it grants a
/// relaunch, which no count of restarts limits.
bool decide_after_stop(JobState& state, const Losses& losses, const Policy& policy);

/// Whether the verdict on a state in kStopping will end the job, if no node is lost meanwhile.
bool is_bound_to_fail(JobState state, const Policy& policy);

}  // namespace convoy::membership
