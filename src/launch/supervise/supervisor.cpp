#include "launch/supervise/supervisor.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "base/error.h"
#include "base/system.h"
#include "telemetry/cause.h"

namespace convoy::launch {

namespace event = membership::event;
using membership::Failure;

namespace {

/// A long job must hear of an unused flag before its end, but its script needs time to set up.
constexpr Duration kTimeToUseFlags = 5min;
/// A scheduler signals a job's processes one after another, within this time.
constexpr Duration kSignalSpread = 1s;

bool is_ignored_by_default(int signal) {
  return signal == SIGURG || signal == SIGWINCH || signal == SIGCONT;
}

bool is_in_steps(const Worker& worker) {
  return worker.progress() != nullptr && worker.progress()->generation > 0;
}

}  // namespace

Supervisor::Supervisor(net::Loop& loop, Reaper& reaper, Logs& logs, Recorder& recorder,
                       SnapshotCache& snapshots, const JobSpec& spec)
    : loop_(loop),
      reaper_(reaper),
      logs_(logs),
      recorder_(recorder),
      snapshots_(snapshots),
      spec_(spec),
      exits_watch_(loop, reaper.exits_fd(), [this] { read_exits(); }),
      wait_for_cause_(loop),
      fork_server_(loop, reaper, logs, spec, [this] { review(); }),
      watchdog_(loop, workers_, spec),
      asked_saves_(loop, workers_),
      review_soon_(loop),
      wait_for_signal_(loop),
      unused_flags_(spec),
      unused_flags_timer_(loop) {
  if (spec.chaos) chaos_.emplace(loop, logs, *spec.chaos, [this] { return dispensable_workers(); });
}

void Supervisor::start(std::vector<Stage> stages, const membership::JobState& state,
                       std::string where, Listener listener) {
  state_ = State::kRunning;
  listener_ = std::move(listener);
  where_ = std::move(where);
  stages_.assign(std::move_iterator(stages.begin()), std::move_iterator(stages.end()));
  told_success_ = told_failure_ = false;
  if (spec_.parameter_server) {
    replacer_.emplace(LoneReplacer::Context{logs_, recorder_, snapshots_, workers_, where_},
                      spec_.policy, state);
  }
  if (!std::exchange(has_started_, true))
    unused_flags_timer_.after(kTimeToUseFlags, [this] { warn_of_unused_flags(); });
  watchdog_.start(false);
  review();
}

void Supervisor::hand_over() {
  if (live_workers_) return;
  state_ = State::kRunning;
  wait_for_cause_.cancel();
  live_workers_.emplace(LiveWorkers::Context{
      loop_, reaper_, logs_, recorder_, snapshots_, fork_server_, spec_, workers_, resumable_,
      handler(), [this](membership::Event event) { tell(std::move(event)); }});
  watchdog_.start(true);
}

void Supervisor::begin_generation(const membership::StatePtr& state, int node_rank,
                                  std::string where, Listener listener) {
  listener_ = std::move(listener);
  hand_over();
  live_workers_->begin_generation(state, node_rank, std::move(where));
}

void Supervisor::end_generation() {
  hand_over();
  live_workers_->end_generation();
  tell(event::WorkersStopped{});
}

/// A sharded `job.steps` is not live, and survives a loss by a restart.
std::vector<Worker*> Supervisor::dispensable_workers() {
  if (live_workers() != nullptr) return live_workers_->dispensable_workers();
  std::vector<Worker*> workers;
  for (Worker& worker : workers_) {
    if (state_ != State::kRunning || !resumable_ || !is_in_steps(worker) || worker.has_ended() ||
        worker.is_victim())
      return {};
    workers.push_back(&worker);
    unused_flags_.note_chaos();
  }
  return workers;
}

Worker::MessageHandler Supervisor::handler() {
  return [this](Worker& from, Report& report) { on_message(from, report); };
}

void Supervisor::start_stage() {
  Stage stage = std::move(stages_.front());
  stages_.pop_front();
  for (WorkerPlan& plan : stage) {
    if (plan.role == Role::kTuner && tuned_) continue;  // Its result holds for later attempts.
    if (!start_process(std::move(plan))) return;
  }
  // In any other job, the script first has to show that a restart would resume.
  if (spec_.policy.max_restarts > 0 || spec_.policy.survives_node_loss)
    launch_fork_server(workers_.back().plan());
}

bool Supervisor::start_process(WorkerPlan plan) {
  const std::string label = plan.label;
  try {
    const Worker::Starter starter = fork_server_.starter_for(plan);
    const Worker& worker =
        workers_.emplace_back(loop_, logs_, std::move(plan), spec_.environment, starter, handler());
    recorder_.note_start(worker, fork_server_.was_last_warm());
    logs_.say(LogLevel::kDebug, concat("started ", label, " as process ", worker.pid()));
    return true;
  } catch (const Error& error) {
    report({.summary = concat(label, " on ", where_, " could not be started: ", error.what()),
            .time = wall_microseconds()});
    return false;
  }
}

void Supervisor::launch_fork_server(const WorkerPlan& model) {
  if (model.role != Role::kWorker || !fork_server_.can_serve()) return;
  fork_server_.launch(model);
  unused_flags_.note_fork_server();
}

void Supervisor::on_message(Worker& worker, Report& report) {
  recorder_.on_message(worker, report);
  resumable_ |= report.is<protocol::Checkpointing>() || report.is<protocol::SavePolicyChosen>();
  if (replacer_) replacer_->on_message(worker, report);
  unused_flags_.on_message(report);
  asked_saves_.on_message(worker, report);
  snapshots_.on_message(worker, report);
  if (resumable_ || report.is<protocol::EnteredSteps>()) launch_fork_server(worker.plan());
  if (live_workers_) {
    review_soon_.after(0s, [this] { review(); });  // Deferred: a review may remove the sender.
  } else if (report.is<protocol::EnteredSteps>() && !spec_.parameter_server) {
    const auto is_in = [](const Worker& other) {
      return other.plan().role != Role::kWorker || other.is_in_loop();
    };
    if (std::ranges::all_of(workers_, is_in)) tell(event::WorkersInLoop{});
  } else if (const auto* stop = report.as<protocol::Stopping>();
             stop != nullptr && stop->was_received_here && state_ == State::kRunning) {
    if (const auto signal = catchable_signal(signal_name(stop->signal))) {
      tell(event::Signalled{*signal});
    }
  }
}

void Supervisor::read_exits() {
  while (const auto status = reaper_.next_exit()) {
    if (status->pid == 0 && state_ == State::kStopping) {
      for (Worker& worker : workers_) worker.catch_up();
      snapshots_.inherit_all();
      live_workers_.reset();
      workers_.clear();
      state_ = State::kIdle;
      tell(event::WorkersStopped{std::exchange(unreported_, std::nullopt)});
    }
    if (state_ == State::kRunning && is_wrapper_ended_by_stop_signal(*status)) {
      held_ends_.push_back(*status);
      wait_for_signal_.after(kSignalSpread, [this] {
        release_held_ends();
        review();
      });
    } else {
      note_end(*status);
    }
  }
  review();
}

/// A shell around the training process dies of a signal that a scheduler sends to all processes.
/// To count that as a failure would kill the training process in the middle of its save.
bool Supervisor::is_wrapper_ended_by_stop_signal(const ExitStatus& status) const {
  const auto worker = std::ranges::find(workers_, status.pid, &Worker::pid);
  return worker != workers_.end() && worker->trainer() != worker->pid() &&
         WIFSIGNALED(status.wait_status) && spec_.is_save_signal(WTERMSIG(status.wait_status));
}

void Supervisor::release_held_ends() {
  wait_for_signal_.cancel();
  for (const ExitStatus& status : std::exchange(held_ends_, {})) note_end(status);
}

void Supervisor::note_end(const ExitStatus& status) {
  if (live_workers() != nullptr) live_workers_->note_end(status);
  for (Worker& worker : workers_) {
    if (worker.pid() != status.pid || worker.has_ended()) continue;
    worker.note_end(status);
    if (resumable_ && is_in_steps(worker)) unused_flags_.note_chaos();
    recorder_.note_exit(worker, status.wait_status);
    const Failure failure = worker.failure(where_);
    snapshots_.note_end(worker, state_ == State::kRunning && worker.has_failed() &&
                                    !worker.was_killed() && !failure.bystander &&
                                    failure.exit_code != membership::kRelaunchCode);
    const std::string end = concat(worker.plan().label, ' ', describe_exit(status.wait_status));
    const bool failed_hook = worker.plan().role == Role::kPreHook && worker.has_failed();
    logs_.say(failed_hook ? LogLevel::kWarning : LogLevel::kDebug, end);
    // Paddle's servers never exit by themselves, so this is how each successful job of theirs ends.
    if (worker.plan().role == Role::kServer && state_ == State::kStopping &&
        failure.evidence.find("Termination signal") != std::string::npos) {
      logs_.say(
          LogLevel::kWarning,
          worker.plan().label +
              " has not failed: the launcher stopped it once no trainer needed it, and Paddle "
              "prints \"FatalError: Termination signal\" for every SIGTERM");
    }
    tuned_ |= worker.plan().role == Role::kTuner && !worker.has_failed();
  }
}

void Supervisor::review() {
  if (live_workers() != nullptr) return live_workers_->review();
  if (state_ != State::kRunning || told_failure_) return;
  if (replacer_) {
    replacer_->review();
    if (replacer_->has_plans() && fork_server_.prepare()) {
      for (WorkerPlan& plan : replacer_->take_plans()) start_process(std::move(plan));
    }
    if (told_failure_) return;
  }
  if (const auto ended = first_failure(true)) {
    // A worker that announced its error earlier is the cause. Its exit code is still to come.
    for (Worker& worker : workers_) worker.catch_up();
    const Failure first = first_failure(false).value_or(*ended);
    const bool all_ended = std::ranges::all_of(workers_, &Worker::has_ended);
    if (first == *ended && (!first.bystander || (all_ended && spec_.terms.nodes.max == 1))) {
      report(first);
    } else if (!wait_for_cause_.is_set()) {
      wait_for_cause_.after(telemetry::kWaitForCause,
                            [this, first] { report(first_failure(false).value_or(first)); });
    }
    return;
  }
  if (replacer_ && replacer_->has_plans()) return;
  const auto is_over = [](const Worker& worker) {
    return worker.has_ended() || worker.plan().role == Role::kServer;
  };
  while (!told_failure_ && std::ranges::all_of(workers_, is_over)) {
    if (stages_.empty()) {
      if (!std::exchange(told_success_, true)) tell(event::WorkersSucceeded{});
      return;
    }
    const bool runs_the_script = stages_.size() == 1 && stages_[0].back().role == Role::kWorker;
    if (runs_the_script && !fork_server_.prepare()) return;
    start_stage();
  }
}

std::optional<Failure> Supervisor::first_failure(bool only_ended) const {
  std::optional<Failure> first;
  for (const Worker& worker : workers_) {
    if (worker.plan().role == Role::kPreHook) continue;
    if (!worker.has_failed() && (only_ended || !worker.failing_since())) continue;
    Failure failure = worker.failure(where_);
    if (worker.is_victim()) {
      failure.summary = concat("--chaos killed ", worker.plan().label, " on ", where_);
      failure.exit_code = membership::kRelaunchCode;  // It costs no restart.
    }
    failure.resumable = resumable_;
    // If the others could not go on with a replacement, that one loss costs only this restart.
    const int replacements = replacer_ ? replacer_->replacements() : 0;
    failure.replacements = std::max(replacements - (failure.bystander ? 1 : 0), 0);
    failure.stored_step = snapshots_.saved_step();
    if (!first || membership::outranks(failure, *first)) first = std::move(failure);
  }
  return first;
}

void Supervisor::report(Failure failure) {
  wait_for_cause_.cancel();
  told_failure_ = true;
  tell(event::WorkersFailed{std::move(failure)});
}

void Supervisor::stop(int signal, Duration grace, bool is_broken) {
  if (state_ != State::kRunning) return;
  wait_for_cause_.cancel();
  state_ = State::kStopping;
  watchdog_.stop();
  if (live_workers_) live_workers_->stop();
  for (Worker& worker : workers_) worker.catch_up();
  if (!told_failure_ && !live_workers_) unreported_ = first_failure(false);
  // A worker that saves gets the signal alone, since it may need its children until it has saved.
  std::vector<pid_t> spared;
  for (const Worker& worker : workers_) {
    // It would only wait for the dead rank, and the launcher has its snapshots. One that has raised
    // an error of its own is left to exit by itself.
    if (is_broken && !live_workers_ && !worker.failing_since() && worker.signal_alone(SIGKILL))
      continue;
    if (spec_.is_save_signal(signal) || signal == worker.agreed_signal()) {
      if (worker.signal_alone(signal)) spared.push_back(worker.pid());
    }
  }
  // A process without a handler would not notice such a signal, and would wait for its SIGKILL.
  reaper_.stop_all(is_ignored_by_default(signal) ? SIGTERM : signal, grace, spared);
  release_held_ends();
}

void Supervisor::hurry() {
  if (state_ == State::kStopping) reaper_.stop_all(SIGKILL, 0s);
}

void Supervisor::warn_of_unused_flags() {
  if (!has_started_) return;
  for (const std::string& text : unused_flags_.warnings()) logs_.say(LogLevel::kWarning, text);
}

void Supervisor::tell(membership::Event event) {
  loop_.post([listener = listener_, event = std::move(event)] { listener(event); });
}

}  // namespace convoy::launch
