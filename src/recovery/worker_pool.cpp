#include "recovery/worker_pool.h"

#include <algorithm>

#include "base/check.h"

namespace convoy::recovery {
namespace {

using membership::Failure;
using membership::kRelaunchCode;
using protocol::WorkerPhase;

/// Higher than the limit on failures, since each loss on any node breaks the team.
constexpr int kMaxBreaksWithoutProgress = 20;
constexpr Duration kLongestBackOff = 30s;

bool is_past_the_loop(const WorkerStatus& worker) {
  return worker.phase == WorkerPhase::kLeft || worker.phase == WorkerPhase::kFinished;
}

/// A worker that cannot start is tried ever more slowly, while the others train.
Duration back_off(int false_starts) {
  if (false_starts < 2) return 0s;
  return std::min<Duration>(1s * (1 << std::min(false_starts - 2, 5)), kLongestBackOff);
}

}  // namespace

WorkerPool::WorkerPool(std::size_t slots, const membership::Policy& policy)
    : budget_(policy), slots_(slots) {}

int WorkerPool::offer(const NodeStatus& node) {
  offered_.clear();
  for (std::size_t index = 0; index < slots_.size(); ++index) {
    slots_[index].worker = node.slots.at(index);
    if (slots_[index].is_ready()) offered_.push_back(slots_[index].worker->pid);
  }
  return static_cast<int>(offered_.size());
}

void WorkerPool::begin_generation(const membership::JobState& state, std::string where) {
  CONVOY_CHECK(state.generation > generation_);
  where_ = std::move(where);
  generation_ = state.generation;
  budget_.follow(state.restarts, state.max_restarts);
  is_running_ = true;
  is_ending_ |= state.is_ending;
  has_reported_success_ = false;
  for (Slot& slot : slots_)
    slot.was_in_a_team |= slot.worker && std::ranges::count(offered_, slot.worker->pid) != 0;
}

void WorkerPool::give_up(Failure failure, const std::string& consequence) {
  if (final_failure_) return;
  failure.consequence = consequence;
  if (failure.exit_code == kRelaunchCode) failure.exit_code = 1;
  final_failure_ = std::move(failure);
}

PoolEffects WorkerPool::review(const NodeStatus& node, TimePoint now) {
  PoolEffects effects;
  is_resumable_ = node.is_resumable;
  for (std::size_t index = 0; index < slots_.size(); ++index) {
    slots_[index].worker = node.slots.at(index);
    if (node.slots[index]) steps_ = std::max(steps_, node.slots[index]->steps);
  }
  for (Slot& slot : slots_) {
    if (!slot.worker || !slot.worker->exit) continue;
    const WorkerStatus worker = *std::exchange(slot.worker, std::nullopt);
    if (std::exchange(slot.is_cancelled, false)) continue;
    const bool has_succeeded = worker.exit->failure.exit_code == 0 && is_past_the_loop(worker);
    has_succeeded ? on_success(slot, worker, effects) : on_failure(slot, worker, now, effects);
  }
  if (is_ending_ && last_error_ && last_error_->second == steps_) give_up(last_error_->first);
  if (!final_failure_ && generation_ > 0) fill_slots(node.can_start, now, effects);
  if (!is_running_) return effects;

  const std::optional<std::string> reason = reason_to_regroup();
  const auto is_busy = [](const Slot& slot) { return slot.worker || slot.must_finish; };
  is_running_ = !final_failure_ && !reason;
  if (final_failure_) {
    effects.event = membership::event::WorkersFailed{*final_failure_};
  } else if (reason) {
    effects.event = membership::event::RegroupNeeded{*reason, budget_.restarts()};
  } else if (is_ending_ && std::ranges::none_of(slots_, is_busy) &&
             !std::exchange(has_reported_success_, true)) {
    effects.event = membership::event::WorkersSucceeded{};
  }
  return effects;
}

void WorkerPool::on_success(Slot& slot, const WorkerStatus& worker, PoolEffects& effects) {
  slot.must_finish = false;
  is_ending_ = true;
  steps_at_success_ = steps_at_success_.value_or(steps_);
  if (std::exchange(steps_of_last_leaver_, worker.steps).value_or(worker.steps) != worker.steps) {
    effects.warnings.emplace_back(
        "workers left job.steps at different steps, so their models differ. All workers must break "
        "at the same step");
  }
  // It has done its part in this generation, so its absence is no reason to regroup. Between
  // generations it may have been offered for the next, whose ranks must then stay as they are.
  if (is_running_ && worker.generation == generation_) std::erase(offered_, worker.pid);
}

void WorkerPool::on_failure(Slot& slot, const WorkerStatus& worker, TimePoint now,
                            PoolEffects& effects) {
  WorkerExit exit = *worker.exit;
  Failure& failure = exit.failure;
  if (failure.exit_code == 0) {
    failure.summary += " before the end of job.steps";
    failure.exit_code = 1;
  }
  effects.failures.push_back(exit);
  // Other workers have trained on since one left the loop and succeeded, after which no worker is
  // replaced.
  if (steps_at_success_ && steps_ > *steps_at_success_ + 1 && !is_past_the_loop(worker))
    return give_up(failure);

  const bool is_relaunch = failure.exit_code == kRelaunchCode;
  const bool has_finished = worker.phase == WorkerPhase::kFinished;
  if (is_past_the_loop(worker) && !exit.was_killed && !is_relaunch) {
    last_error_ = {failure, steps_};
    if (has_finished) return give_up(failure);
  } else if (is_past_the_loop(worker) && worker.rank == 0 && (has_finished || exit.was_killed)) {
    if (!is_resumable_)
      return give_up(failure, "the job failed after its last step, with no checkpoint");
    slot.must_finish = true;
  }

  slot.false_starts = worker.has_entered_loop ? 0 : slot.false_starts + 1;
  slot.start_at = now + back_off(slot.false_starts);
  // Pace relaunches, since no count limits them and each one regroups the job twice.
  if (is_relaunch)
    slot.start_at = std::max(slot.start_at, slot.started_at + membership::kShortestRelaunch);
  if (exit.is_chaos) return;
  if (!is_relaunch) charge_restart(slot, failure);
  if (final_failure_) return;
  if (exit.was_killed) failure.evidence.clear();
  effects.warnings.push_back(report_of(
      failure, is_ending_ && !slot.must_finish ? "the job ends without it" : "replacing a worker"));
}

void WorkerPool::charge_restart(Slot& slot, const Failure& failure) {
  const RestartBudget::Verdict verdict = budget_.charge(slot.failures, steps_);
  if (verdict == RestartBudget::Verdict::kSpent) give_up(failure);
  if (verdict == RestartBudget::Verdict::kNoProgress) {
    give_up(failure, concat("the job failed ", membership::kMaxFailuresWithoutProgress,
                            " times in a row without a new step"));
  }
}

void WorkerPool::fill_slots(bool can_start, TimePoint now, PoolEffects& effects) {
  for (std::size_t index = 0; index < slots_.size(); ++index) {
    Slot& slot = slots_[index];
    if (is_ending_ && !slot.must_finish) {
      if (slot.worker && slot.worker->generation == 0 && !std::exchange(slot.is_cancelled, true))
        effects.kill.push_back(index);
    } else if (!slot.worker && can_start && slot.start_at > now) {
      effects.review_at = std::min(effects.review_at, slot.start_at);
    } else if (!slot.worker && can_start) {
      effects.start.push_back(index);
      slot.worker = WorkerStatus();
      slot.started_at = now;
    }
  }
}

/// The reason is empty after a loss, which has been reported already.
std::optional<std::string> WorkerPool::reason_to_regroup() {
  const auto broken = std::ranges::find_if(slots_, [&](const Slot& slot) {
    return slot.worker && slot.worker->last_break.generation == generation_;
  });
  for (const int pid : offered_) {
    const auto slot = std::ranges::find_if(
        slots_, [&](const Slot& other) { return other.worker && other.worker->pid == pid; });
    if (slot == slots_.end()) return "";
    // A worker that has run to its end leaves the team some time before it exits.
    const bool is_exiting = broken == slots_.end() && is_past_the_loop(*slot->worker);
    if (!slot->is_ready() && !is_exiting) return "";
  }
  if (broken != slots_.end()) {
    const WorkerStatus& worker = *broken->worker;
    if (breaks_.add(steps_) >= kMaxBreaksWithoutProgress) {
      give_up({.summary = concat(worker.label, " on ", where_, ": ", worker.last_break.cause)},
              concat("the job failed: its team broke ", kMaxBreaksWithoutProgress,
                     " times in a row without a new step"));
    }
    return "";
  }
  // The workers of a new node join together, in one regrouping.
  const auto is_starting = [](const Slot& slot) {
    return slot.worker && !slot.worker->is_ready && !slot.was_in_a_team && slot.false_starts == 0;
  };
  if (offered_.empty() && std::ranges::any_of(slots_, is_starting)) return std::nullopt;
  for (const Slot& slot : slots_) {
    if (slot.is_ready() && std::ranges::count(offered_, slot.worker->pid) == 0)
      return concat(slot.worker->label, " on ", where_, " joins");
  }
  return std::nullopt;
}

}  // namespace convoy::recovery
