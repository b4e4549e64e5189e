#pragma once

#include <deque>

#include "launch/supervise/asked_saves.h"
#include "launch/supervise/chaos.h"
#include "launch/supervise/live_workers.h"
#include "launch/supervise/lone_replacer.h"
#include "launch/supervise/unused_flags.h"
#include "launch/supervise/watchdog.h"
#include "membership/messages.h"

namespace convoy::launch {

/// Runs one attempt's processes on this node, and decides which of them failed first.
///
/// A process that ends after `stop` has not failed. A failure that blames a peer is not reported at
/// once, so that the real cause has time to appear on this node or another.
class Supervisor {
 public:
  /// Receives the events whose names begin with Workers, and Signalled if a worker got the signal.
  /// It is never called from inside a call to this class.
  using Listener = std::function<void(membership::Event)>;

  Supervisor(net::Loop& loop, Reaper& reaper, Logs& logs, Recorder& recorder,
             SnapshotCache& snapshots, const JobSpec& spec);

  /// `where` names this node in reports.
  void start(std::vector<Stage> stages, const membership::JobState& state, std::string where,
             Listener listener);
  /// With `is_broken`, workers that would try to save are killed at once.
  void stop(int signal, Duration grace, bool is_broken = false);

  // In a live job a LiveWorkers takes the workers over, and `stop` ends it.
  void begin_generation(const membership::StatePtr& state, int node_rank, std::string where,
                        Listener listener);
  void end_generation();
  /// Null unless a LiveWorkers has taken the workers over.
  LiveWorkers* live_workers() {
    return live_workers_ && state_ == State::kRunning ? &*live_workers_ : nullptr;
  }

  [[nodiscard]] const std::list<Worker>& workers() const { return workers_; }
  Watchdog& watchdog() { return watchdog_; }
  AskedSaves& asked_saves() { return asked_saves_; }

  /// Cuts short the grace period of a stop that is under way.
  void hurry();

  /// Warns of the flags that the script has not used, if this node has started the script.
  void warn_of_unused_flags();

 private:
  enum class State : std::uint8_t { kIdle, kRunning, kStopping };

  void read_exits();
  void note_end(const ExitStatus& status);
  [[nodiscard]] bool is_wrapper_ended_by_stop_signal(const ExitStatus& status) const;
  void release_held_ends();
  void start_stage();
  /// Reports a failure and returns false if the process cannot be started.
  bool start_process(WorkerPlan plan);
  void launch_fork_server(const WorkerPlan& model);
  void hand_over();
  std::vector<Worker*> dispensable_workers();
  Worker::MessageHandler handler();
  void on_message(Worker& worker, Report& report);
  void review();
  void report(membership::Failure failure);
  [[nodiscard]] std::optional<membership::Failure> first_failure(bool only_ended) const;
  void tell(membership::Event event);

  net::Loop& loop_;
  Reaper& reaper_;
  Logs& logs_;
  Recorder& recorder_;
  SnapshotCache& snapshots_;
  const JobSpec& spec_;
  net::ReadWatch exits_watch_;
  net::Timer wait_for_cause_;
  ForkServer fork_server_;

  State state_ = State::kIdle;
  Listener listener_;
  std::string where_;
  std::deque<Stage> stages_;
  std::list<Worker> workers_;
  Watchdog watchdog_;
  AskedSaves asked_saves_;
  std::optional<LiveWorkers> live_workers_;
  std::optional<LoneReplacer> replacer_;
  std::optional<Chaos> chaos_;
  net::Timer review_soon_;
  std::vector<ExitStatus>
      held_ends_;  ///< Wrappers' exits, held while the launcher may still get their signal.
  net::Timer wait_for_signal_;
  UnusedFlags unused_flags_;
  net::Timer unused_flags_timer_;
  bool has_started_ = false;
  bool told_success_ = false;
  bool told_failure_ = false;
  bool tuned_ = false;
  bool resumable_ = false;
  std::optional<membership::Failure> unreported_;
};

}  // namespace convoy::launch
