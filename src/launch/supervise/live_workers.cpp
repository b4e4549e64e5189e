#include "launch/supervise/live_workers.h"

#include <csignal>

#include "base/error.h"
#include "base/system.h"
#include "launch/plan/team_plan.h"
#include "launch/process/descendants.h"
#include "launch/supervise/ended_worker.h"

namespace convoy::launch {
namespace {

bool has_slot(const Worker& worker) { return worker.plan().role == Role::kWorker; }

recovery::WorkerStatus status_of(const Worker& worker, const std::string& where) {
  recovery::WorkerStatus status{
      .pid = worker.pid(),
      .label = worker.plan().label,
      .has_entered_loop = worker.has_entered_loop(),
      // The kernel takes long to free a large process, and reports its end only after that.
      .is_ready = worker.is_in_loop() && condition_of(worker.trainer()) != Condition::kEnding,
      .last_break = worker.last_break()};
  if (const telemetry::Progress* page = worker.progress()) {
    status.phase = page->phase;
    status.steps = page->steps;
    status.generation = page->generation;
    status.rank = page->rank;
  }
  if (worker.has_ended())
    status.exit = {worker.failure(where), worker.was_killed(), worker.is_victim()};
  return status;
}

}  // namespace

LiveWorkers::LiveWorkers(Context context)
    : context_(std::move(context)),
      pool_(context_.spec.workers, context_.spec.policy),
      review_timer_(context_.loop) {
  if (context_.workers.empty() && !context_.spec.pre_hook.empty()) {
    pre_hook_.emplace(
        context_.loop, context_.logs, plan_shell_command(Role::kPreHook, context_.spec.pre_hook),
        context_.spec.environment, Worker::by_exec(context_.reaper), context_.handler);
  }
}

recovery::NodeStatus LiveWorkers::observe() const {
  recovery::NodeStatus node{.can_start = !pre_hook_, .is_resumable = context_.is_resumable};
  node.slots.resize(context_.spec.workers);
  for (const Worker& worker : context_.workers) {
    if (has_slot(worker)) node.slots.at(worker.plan().local_index) = status_of(worker, where_);
  }
  return node;
}

void LiveWorkers::begin_generation(const membership::StatePtr& state, int node_rank,
                                   std::string where) {
  where_ = std::move(where);
  pool_.begin_generation(*state, where_);
  const std::vector<protocol::Assignment> assignments =
      plan_team(context_.spec, std::exchange(state_, state).get(), *state, node_rank);
  team_size_ = assignments.empty() ? 0 : assignments[0].size;
  const std::vector<int>& offered = pool_.offered();
  for (const Worker& worker : context_.workers) {
    if (const auto found = std::ranges::find(offered, worker.pid()); found != offered.end())
      worker.assign(assignments.at(found - offered.begin()));
  }
  joiner_plans_ = plan_joiners(context_.spec, *state, node_rank);
  review();
}

void LiveWorkers::note_ending() {
  pool_.note_ending();
  review();
}

void LiveWorkers::note_end(const ExitStatus& status) {
  if (!pre_hook_ || pre_hook_->pid() != status.pid) return;
  if (status.wait_status != 0)
    context_.logs.say(LogLevel::kWarning, "pre-hook " + describe_exit(status.wait_status));
  pre_hook_->note_end(status);
  pre_hook_.reset();
}

void LiveWorkers::review() {
  if (is_stopped_) return;
  const recovery::NodeStatus node = observe();
  const recovery::PoolEffects effects = pool_.review(node, Clock::now());
  context_.workers.remove_if([&](const Worker& worker) {
    if (!has_slot(worker) || !worker.has_ended()) return false;
    clean_up_after(worker, context_.snapshots);
    return true;
  });
  for (const recovery::WorkerExit& exit : effects.failures)
    context_.recorder.note_failure(exit.failure, exit.is_chaos);
  for (const std::string& text : effects.warnings) context_.logs.say(LogLevel::kWarning, text);
  for (const std::size_t slot : effects.kill) ::kill(node.slots[slot]->pid, SIGKILL);
  if (effects.event) context_.tell(*effects.event);
  if (effects.review_at != TimePoint::max())
    review_timer_.at(effects.review_at, [this] { review(); });
  // The pool asks again for the workers that are not started now.
  if (effects.start.empty() || !context_.fork_server.prepare()) return;
  for (const std::size_t slot : effects.start) start_worker(joiner_plans_.at(slot));
}

void LiveWorkers::start_worker(const WorkerPlan& plan) {
  try {
    const Worker& worker =
        context_.workers.emplace_back(context_.loop, context_.logs, plan, context_.spec.environment,
                                      context_.fork_server.starter_for(plan), context_.handler);
    context_.recorder.note_start(worker, context_.fork_server.was_last_warm());
  } catch (const Error& error) {
    pool_.give_up(
        {.summary = concat(plan.label, " on ", where_, " could not be started: ", error.what())});
    review_timer_.after(0s, [this] { review(); });
  }
}

std::vector<Worker*> LiveWorkers::dispensable_workers() {
  review();
  std::vector<Worker*> team;
  for (Worker& worker : context_.workers) {
    if (pool_.is_running() && has_slot(worker) && !worker.is_victim() &&
        worker.progress() != nullptr && worker.progress()->generation == state_->generation)
      team.push_back(&worker);
  }
  const bool is_spared = team_size_ < 2 && (context_.spec.workers > 1 || !context_.is_resumable);
  return is_spared ? std::vector<Worker*>() : team;
}

}  // namespace convoy::launch
