#pragma once

#include <list>
#include <random>

#include "launch/record/recorder.h"
#include "launch/snapshots/snapshot_cache.h"
#include "launch/supervise/fork_server.h"
#include "recovery/worker_pool.h"

namespace convoy::launch {

/// Runs a node's workers once the job has entered `job.steps`. It passes the processes' status to a
/// recovery::WorkerPool, which makes the decisions, and carries out the pool's effects. It also
/// implements `--chaos`.
class LiveWorkers {
 public:
  /// What the Supervisor shares with it.
  struct Context {
    net::Loop& loop;
    Reaper& reaper;
    Logs& logs;
    Recorder& recorder;
    SnapshotCache& snapshots;
    ForkServer& fork_server;
    const JobSpec& spec;
    std::list<Worker>& workers;
    const bool& is_resumable;
    Worker::MessageHandler handler;
    std::function<void(membership::Event)> tell;
  };

  explicit LiveWorkers(Context context);

  int offer_workers() { return pool_.offer(observe()); }
  void begin_generation(const membership::StatePtr& state, int node_rank, std::string where);
  void end_generation() { pool_.end_generation(); }
  /// The Supervisor is stopping the workers, so from now on this class starts and kills none.
  void stop();
  /// A worker of the job has succeeded.
  void note_ending();
  void note_end(const ExitStatus& status);
  /// Looks at the workers, and acts on what has changed.
  void review();

 private:
  [[nodiscard]] recovery::NodeStatus observe() const;
  void start_worker(const WorkerPlan& plan);
  void schedule_chaos();
  void kill_for_chaos();

  Context context_;
  recovery::WorkerPool pool_;
  membership::StatePtr state_;
  std::string where_;
  int team_size_ = 0;
  bool is_stopped_ = false;
  std::vector<WorkerPlan> joiner_plans_;  ///< By slot.
  std::optional<Worker> pre_hook_;
  net::Timer review_timer_;
  net::Timer chaos_timer_;
  std::mt19937_64 random_{std::random_device()()};
  std::int64_t steps_at_chaos_ = 0;
};

}  // namespace convoy::launch
