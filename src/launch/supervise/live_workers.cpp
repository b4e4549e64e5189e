#include "launch/supervise/live_workers.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/system.h"
#include "launch/plan/team_plan.h"
#include "launch/process/descendants.h"
#include "launch/record/recorder.h"
#include "membership/policy.h"

namespace convoy::launch {
namespace {

using membership::Failure;
using telemetry::WorkerPhase;

/// A team breaks more often than workers fail: each loss on any node breaks it.
constexpr int kMaxBreaksWithoutProgress = 20;
constexpr Duration kLongestBackOff = 30s;
constexpr Duration kChaosRetry = 50ms;

bool is_past_the_loop(const Worker& worker) {
  const WorkerPhase phase =
      worker.progress() != nullptr ? worker.progress()->phase.load() : WorkerPhase::kSettingUp;
  return phase == WorkerPhase::kLeft || phase == WorkerPhase::kFinished;
}

std::int64_t last_team_of(const Worker& worker) {
  return worker.progress() != nullptr ? worker.progress()->generation.load() : 0;
}

Failure request(std::string reason) {
  return {.summary = std::move(reason), .exit_code = membership::kRelaunchCode};
}

}  // namespace

LiveWorkers::LiveWorkers(Means means)
    : means_(std::move(means)),
      slots_(means_.spec.workers),
      restart_timer_(means_.loop),
      chaos_timer_(means_.loop) {
  for (Worker& worker : means_.workers) {
    if (worker.plan().role != Role::kWorker) continue;
    slots_.at(worker.plan().local_index).worker = &worker;
  }
  if (means_.workers.empty() && !means_.spec.pre_hook.empty()) {
    pre_hook_.emplace(means_.loop, means_.logs,
                      plan_shell_command(Role::kPreHook, means_.spec.pre_hook),
                      means_.spec.environment, Worker::by_exec(means_.reaper), means_.handler);
  }
  schedule_chaos();
}

std::vector<pid_t> LiveWorkers::ready_workers() const {
  std::vector<pid_t> pids;
  for (const Slot& slot : slots_) {
    // The kernel takes long to free a large process, and reports its end only after that.
    if (slot.worker != nullptr && slot.worker->is_in_loop() && !slot.is_cancelled &&
        condition_of(slot.worker->trainer()) != Condition::kEnding) {
      pids.push_back(slot.worker->pid());
    }
  }
  return pids;
}

int LiveWorkers::offer() {
  offered_ = ready_workers();
  return static_cast<int>(offered_.size());
}

void LiveWorkers::begin(const membership::StatePtr& state, int node_rank, std::string where) {
  where_ = std::move(where);
  generation_ = state->generation;
  is_current_ = true;
  has_told_success_ = false;
  const std::vector<protocol::Assignment> places =
      plan_team(means_.spec, std::exchange(state_, state).get(), *state, node_rank);
  team_size_ = places.empty() ? 0 : places[0].size;
  for (Slot& slot : slots_) {
    const auto found =
        slot.worker != nullptr ? std::ranges::find(offered_, slot.worker->pid()) : offered_.end();
    if (found == offered_.end()) continue;
    slot.was_in_a_team = true;
    slot.worker->assign(places.at(found - offered_.begin()));
  }
  plans_ = plan_joiners(means_.spec, *state, node_rank);
  if (!fork_server_ && !pre_hook_ && !plans_.empty() && ForkServer::suits(plans_[0])) {
    fork_server_.emplace(means_.loop, means_.reaper, means_.logs, means_.spec, plans_[0],
                         [this] { review(); });
  }
  is_ending_ |= state->is_ending;
  review();
}

void LiveWorkers::disband() {
  is_disbanded_ = true;
  chaos_timer_.cancel();
}

void LiveWorkers::note_ending() {
  is_ending_ = true;
  review();
}

void LiveWorkers::note_end(const ExitStatus& status) {
  if (fork_server_) fork_server_->note_end(status);
  if (!pre_hook_ || pre_hook_->pid() != status.pid) return;
  if (status.wait_status != 0)
    means_.logs.say(LogLevel::kWarning, "pre-hook " + describe_exit(status.wait_status));
  pre_hook_->note_end(status);
  pre_hook_.reset();
}

void LiveWorkers::review() {
  if (is_disbanded_) return;
  for (const Slot& slot : slots_) {
    if (slot.worker != nullptr && slot.worker->progress() != nullptr)
      steps_ = std::max(steps_, slot.worker->progress()->steps.load());
  }
  for (Slot& slot : slots_) {
    if (slot.worker == nullptr || !slot.worker->has_ended()) continue;
    Worker& worker = *std::exchange(slot.worker, nullptr);
    ::kill(-worker.pid(), SIGKILL);  // Its loader's processes.
    means_.snapshots.inherit(worker.pid());
    decide_on_stop(slot, worker);
    means_.workers.remove_if([&](const Worker& other) { return &other == &worker; });
  }
  if (is_ending_ && last_error_ && steps_at_error_ == steps_)
    give_up(*last_error_, "the job failed");
  if (!final_failure_) fill_slots();
  if (!is_current_) return;

  std::optional<Failure> news = reason_to_regroup();
  if (final_failure_) news = final_failure_;
  const bool is_done = is_ending_ && std::ranges::none_of(slots_, [](const Slot& slot) {
                         return slot.worker != nullptr || slot.must_finish;
                       });
  if (news) {
    is_current_ = false;
    means_.tell(membership::event::WorkersFailed{*news});
  } else if (is_done && !std::exchange(has_told_success_, true)) {
    means_.tell(membership::event::WorkersSucceeded{});
  }
}

std::optional<Failure> LiveWorkers::reason_to_regroup() {
  const std::vector<pid_t> ready = ready_workers();
  const auto breaks = std::ranges::find_if(slots_, [&](const Slot& slot) {
    return slot.worker != nullptr && slot.worker->last_break().generation == generation_;
  });
  for (const pid_t pid : offered_) {
    const auto slot = std::ranges::find_if(
        slots_, [&](const Slot& s) { return s.worker != nullptr && s.worker->pid() == pid; });
    // One that has run to its end closes its link some time before it is gone.
    const bool is_ending =
        slot != slots_.end() && breaks == slots_.end() && is_past_the_loop(*slot->worker);
    if (!is_ending && std::ranges::count(ready, pid) == 0) return request("");
  }
  if (breaks != slots_.end()) {
    breaks_without_progress_ =
        std::exchange(steps_at_break_, steps_) == steps_ ? breaks_without_progress_ + 1 : 1;
    if (breaks_without_progress_ >= kMaxBreaksWithoutProgress) {
      give_up({.summary = concat(breaks->worker->plan().label, " on ", where_, ": ",
                                 breaks->worker->last_break().cause)},
              concat("the job failed: its team broke ", kMaxBreaksWithoutProgress,
                     " times in a row without a new step"));
    }
    return request("");
  }
  // Workers that were started together join together, unless the team has none.
  const auto is_on_its_way = [&](const Slot& slot) {
    return slot.worker != nullptr && !slot.worker->is_in_loop() && !slot.was_in_a_team &&
           slot.false_starts == 0 && offered_.empty();
  };
  for (const Slot& slot : slots_) {
    if (slot.worker == nullptr || std::ranges::count(ready, slot.worker->pid()) == 0) continue;
    if (std::ranges::count(offered_, slot.worker->pid()) == 0 &&
        std::ranges::none_of(slots_, is_on_its_way)) {
      return request(concat(slot.worker->plan().label, " on ", where_, " joins"));
    }
  }
  return std::nullopt;
}

void LiveWorkers::decide_on_stop(Slot& slot, Worker& worker) {
  if (std::exchange(slot.is_cancelled, false)) return;
  if (!worker.has_failed() && is_past_the_loop(worker)) {
    slot.must_finish = false;
    steps_at_success_ = steps_at_success_.value_or(steps_);
    const std::int64_t own_steps = worker.progress()->steps;
    if (std::exchange(steps_of_last_leaver_, own_steps).value_or(own_steps) != own_steps) {
      means_.logs.say(LogLevel::kWarning,
                      "workers left job.steps at different steps, so their models differ. All "
                      "workers must break at the same step");
    }
    is_ending_ = true;
    if (last_team_of(worker) == generation_)
      std::erase(offered_, worker.pid());  // None waits for it.
    return;
  }
  Failure failure = worker.failure(where_);
  if (!worker.has_failed()) {
    failure.summary += " before the end of job.steps";
    failure.exit_code = 1;
  }
  means_.recorder.note_failure(failure, worker.is_victim());
  // Others have trained on since one left the loop, and now none is replaced.
  if (steps_at_success_ && steps_ > *steps_at_success_ + 1 && !is_past_the_loop(worker))
    return give_up(failure, "the job failed");
  const bool is_error = !worker.was_killed() && failure.exit_code != membership::kRelaunchCode;
  const bool has_finished =
      worker.progress() != nullptr && worker.progress()->phase == WorkerPhase::kFinished;
  if (is_error && is_past_the_loop(worker)) {
    last_error_ = failure;
    steps_at_error_ = steps_;
    if (has_finished) return give_up(failure, "the job failed");
  } else if (is_past_the_loop(worker) && worker.progress()->rank == 0 &&
             (has_finished || worker.was_killed())) {
    if (!means_.is_resumable())
      return give_up(failure, "the job failed after its last step, with no checkpoint");
    slot.must_finish = true;
  }

  // A worker that cannot start is tried ever more slowly, while the others train.
  slot.false_starts = worker.has_entered_loop() ? 0 : slot.false_starts + 1;
  const int doublings = std::clamp(slot.false_starts - 2, 0, 5);
  slot.start_at =
      Clock::now() +
      (slot.false_starts < 2 ? 0s : std::min<Duration>(1s * (1 << doublings), kLongestBackOff));
  // No count limits relaunches, and each one regroups the job twice.
  if (failure.exit_code == membership::kRelaunchCode)
    slot.start_at = std::max(slot.start_at, slot.started_at + membership::kShortestRelaunch);
  const bool is_free = failure.exit_code == membership::kRelaunchCode || worker.is_victim();
  const membership::Policy& policy = means_.spec.policy;
  if (!is_free)
    slot.failures_without_progress = std::exchange(slot.steps_at_failure, steps_) == steps_
                                         ? slot.failures_without_progress + 1
                                         : 1;
  if (!is_free && !policy.restarts_are_default && ++failures_ > policy.max_restarts)
    return give_up(failure, "the job failed");
  if (policy.restarts_are_default &&
      slot.failures_without_progress >= membership::kMaxFailuresWithoutProgress) {
    return give_up(failure, concat("the job failed ", membership::kMaxFailuresWithoutProgress,
                                   " times in a row without a new step"));
  }
  if (worker.is_victim()) return;
  if (worker.was_killed()) failure.evidence.clear();
  means_.logs.say(LogLevel::kWarning,
                  report_of(failure, is_ending_ && !slot.must_finish ? "the job ends without it"
                                                                     : "replacing a worker"));
}

void LiveWorkers::give_up(Failure failure, const std::string& consequence) {
  if (final_failure_) return;
  failure.consequence = consequence;
  if (failure.exit_code == membership::kRelaunchCode) failure.exit_code = 1;
  final_failure_ = std::move(failure);
}

void LiveWorkers::fill_slots() {
  TimePoint next = TimePoint::max();
  for (std::size_t index = 0; index < plans_.size(); ++index) {
    Slot& slot = slots_[index];
    if (is_ending_ && !slot.must_finish) {
      if (slot.worker != nullptr && last_team_of(*slot.worker) == 0 &&
          !std::exchange(slot.is_cancelled, true)) {
        ::kill(slot.worker->pid(), SIGKILL);
      }
    } else if (slot.worker == nullptr && !pre_hook_ &&
               !(fork_server_ && fork_server_->is_warming())) {
      if (slot.start_at <= Clock::now()) start_worker(index);
      if (slot.worker == nullptr) next = std::min(next, slot.start_at);
    }
  }
  if (next != TimePoint::max()) restart_timer_.at(next, [this] { review(); });
}

void LiveWorkers::start_worker(std::size_t index) {
  const Worker::Starter start = [this](const protocol::ProcessSpec& spec, const Fd& out,
                                       const Fd& err) {
    const std::optional<pid_t> pid =
        fork_server_ ? fork_server_->start(spec, out, err) : std::nullopt;
    return pid ? *pid : means_.reaper.spawn(spec, out, err);
  };
  slots_[index].started_at = Clock::now();
  try {
    slots_[index].worker = &means_.workers.emplace_back(
        means_.loop, means_.logs, plans_[index], means_.spec.environment, start, means_.handler);
    means_.recorder.note_start(*slots_[index].worker);
  } catch (const Error& error) {
    give_up({.summary = concat(plans_[index].label, " on ", where_,
                               " could not be started: ", error.what())},
            "the job failed");
  }
}

void LiveWorkers::schedule_chaos() {
  if (!means_.spec.chaos) return;
  const double share = std::uniform_real_distribution(0.5, 1.5)(random_);
  chaos_timer_.after(std::chrono::duration_cast<Duration>(*means_.spec.chaos * share),
                     [this] { kill_for_chaos(); });
}

/// Only while the job gets further, and never the last holder of a state that is nowhere else.
void LiveWorkers::kill_for_chaos() {
  review();
  std::vector<Worker*> team;
  for (const Slot& slot : slots_) {
    if (slot.worker != nullptr && !slot.worker->is_victim() &&
        last_team_of(*slot.worker) == generation_)
      team.push_back(slot.worker);
  }
  const bool is_spared = team_size_ < 2 && (slots_.size() > 1 || !means_.is_resumable());
  if (is_current_ && !team.empty() && !is_spared && steps_ > steps_at_chaos_) {
    Worker& victim = *team[random_() % team.size()];
    victim.progress()->is_chaos_target = true;
    if (!victim.progress()->is_ending) {
      steps_at_chaos_ = steps_;
      means_.logs.say(LogLevel::kWarning,
                      concat("chaos: killing ", victim.plan().label, " after ",
                             counted(steps_ % telemetry::kStepsOfALoop, "step")));
      victim.kill_as_victim();
      return schedule_chaos();
    }
    victim.progress()->is_chaos_target = false;
  }
  chaos_timer_.after(kChaosRetry, [this] { kill_for_chaos(); });
}

}  // namespace convoy::launch
