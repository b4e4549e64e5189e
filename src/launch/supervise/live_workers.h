#pragma once

#include <random>

#include "launch/record/recorder.h"
#include "launch/supervise/fork_server.h"
#include "launch/supervise/snapshot_cache.h"
#include "membership/messages.h"

namespace convoy::launch {

/// A node's workers once the job has entered `job.steps`, when they outlive a generation.
///
/// Each worker has a *slot*, which a replacement takes over. The node offers the leader those that
/// are in the loop, and tells them their ranks when the generation starts. Whenever that offer is
/// out of date, it asks for a new generation by reporting a failure that costs no restart.
class LiveWorkers {
 public:
  /// What it shares with the Supervisor.
  struct Means {
    net::Loop& loop;
    Reaper& reaper;
    Logs& logs;
    Recorder& recorder;
    SnapshotCache& snapshots;
    const JobSpec& spec;
    std::list<Worker>& workers;
    Worker::MessageHandler handler;
    std::function<void(membership::Event)> tell;
    std::function<bool()> is_resumable;
  };

  explicit LiveWorkers(Means means);

  /// How many workers can be in the next team.
  int offer();
  void begin(const membership::StatePtr& state, int node_rank, std::string where);
  /// The generation is over, and the workers go on.
  void pause() { is_current_ = false; }
  /// The workers are being stopped, so it starts and kills no more.
  void disband();
  /// A worker of the job has succeeded, so none is replaced any more.
  void note_ending();

  void note_end(const ExitStatus& status);
  /// Looks at the workers, and acts on what has changed.
  void review();

 private:
  struct Slot {
    Worker* worker = nullptr;
    bool was_in_a_team = false;
    bool must_finish = false;  ///< It is to redo what a lost rank 0 did after the loop.
    bool is_cancelled = false;
    std::int64_t steps_at_failure = -1;
    int failures_without_progress = 0;
    int false_starts = 0;
    TimePoint started_at;
    TimePoint start_at;  ///< The earliest time for its replacement.
  };

  [[nodiscard]] std::vector<pid_t> ready_workers() const;
  [[nodiscard]] std::optional<membership::Failure> reason_to_regroup();
  void decide_on_stop(Slot& slot, Worker& worker);
  void give_up(membership::Failure failure, const std::string& consequence);
  void fill_slots();
  void start_worker(std::size_t index);
  void kill_for_chaos();
  void schedule_chaos();

  Means means_;
  std::vector<Slot> slots_;
  std::vector<WorkerPlan> plans_;  ///< By slot, for workers that join.
  std::optional<ForkServer> fork_server_;
  std::optional<Worker> pre_hook_;
  net::Timer restart_timer_;
  net::Timer chaos_timer_;
  std::mt19937_64 random_{std::random_device()()};

  std::string where_;
  membership::StatePtr state_;
  std::int64_t generation_ = 0;
  int team_size_ = 0;
  std::vector<pid_t> offered_;
  bool is_current_ = false;
  bool is_disbanded_ = false;
  bool is_ending_ = false;
  bool has_told_success_ = false;
  std::int64_t steps_ = 0;  ///< The most that any worker here has seen committed.
  std::optional<std::int64_t> steps_at_success_;
  std::optional<std::int64_t> steps_of_last_leaver_;
  std::int64_t steps_at_break_ = -1;
  std::int64_t steps_at_chaos_ = 0;
  int breaks_without_progress_ = 0;
  int failures_ = 0;
  std::optional<membership::Failure> last_error_;  ///< Of a script, with no step since.
  std::int64_t steps_at_error_ = 0;
  std::optional<membership::Failure> final_failure_;
};

}  // namespace convoy::launch
