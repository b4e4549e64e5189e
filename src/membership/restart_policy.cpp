#include "membership/restart_policy.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace convoy::membership {
namespace {

void regroup(JobState& state, const std::string& reason) {
  enter(state, Phase::kForming, reason);
  if (!reason.empty()) announce(state, "regrouping: " + reason);
}

void restart(JobState& state, const Failure& failure, const std::string& remark) {
  enter(state, Phase::kForming, failure.summary);
  announce(state, report_of(failure, concat("restart ", ++state.restarts, remark)));
}

void give_up_on(JobState& state, const Failure& failure, const std::string& consequence) {
  finish(state, failure.exit_code, failure.summary);
  announce(state, report_of(failure, consequence));
}

void resume_or_give_up(JobState& state, const Failure& failure) {
  if (failure.stored_step > state.stored_step) state.failures_without_progress = 0;
  state.stored_step = std::max(state.stored_step, failure.stored_step);
  if (++state.failures_without_progress < kMaxFailuresWithoutProgress)
    return restart(state, failure, ", to resume");
  give_up_on(state, failure,
             concat("the job failed ", kMaxFailuresWithoutProgress,
                    " times in a row without a new checkpoint or snapshot"));
}

void decide_on_losses(JobState& state, const Losses& losses, const Policy& policy) {
  const std::string reason = join(losses.texts, ", ");
  if (policy.outlives_a_node(state.is_live)) return regroup(state, reason);
  fail_job(state, losses.exit_code, reason);
}

/// Each node counts its own workers' failures, and says when the job must give up.
void decide_for_live_job(JobState& state, const std::optional<Failure>& failure,
                         const Losses& losses, const Policy& policy) {
  if (failure && !failure->consequence.empty()) {
    give_up_on(state, *failure, failure->consequence);
  } else if (!losses.texts.empty()) {
    decide_on_losses(state, losses, policy);
  } else {
    regroup(state, state.reason);
  }
}

}  // namespace

void enter(JobState& state, Phase phase, const std::string& reason) {
  state.phase = phase;
  state.reason = reason;
  state.waiting.clear();
  state.has_lost_a_node = false;
}

void finish(JobState& state, int exit_code, const std::string& reason) {
  enter(state, Phase::kFinished, reason);
  state.exit_code = exit_code;
}

void announce(JobState& state, const std::string& announcement) {
  state.announcement = announcement;
  ++state.announcements;
}

void fail_job(JobState& state, int exit_code, const std::string& reason) {
  finish(state, exit_code, reason);
  announce(state, "the job failed: " + reason);
}

bool decide_after_stop(JobState& state, const Losses& losses, const Policy& policy) {
  const std::optional<Failure> failure = std::exchange(state.failure, std::nullopt);
  if (failure) state.restarts += failure->replacements;
  if (state.is_live) {
    decide_for_live_job(state, failure, losses, policy);
  } else if (!failure) {
    enter(state, Phase::kForming, state.reason);
  } else if (!losses.texts.empty() && (failure->bystander || policy.survives_node_loss)) {
    // When a node dies, its peers' workers often fail before its lease runs out.
    decide_on_losses(state, losses, policy);
  } else if (failure->exit_code == kRelaunchCode) {
    enter(state, Phase::kForming, failure->summary + " to ask for a relaunch");
    announce(state, state.reason);
    return true;
  } else if (failure->resumable && policy.restarts_are_default) {
    resume_or_give_up(state, *failure);
  } else if (state.restarts < state.max_restarts) {
    restart(state, *failure, concat(" of ", state.max_restarts));
  } else {
    const auto after = state.restarts > 0 ? " after " + counted(state.restarts, "restart") : "";
    give_up_on(state, *failure, "the job failed" + after);
  }
  return false;
}

bool is_bound_to_fail(JobState state, const Policy& policy) {
  decide_after_stop(state, {}, policy);
  return state.phase == Phase::kFinished;
}

}  // namespace convoy::membership
