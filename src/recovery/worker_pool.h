#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "membership/messages.h"
#include "membership/policy.h"
#include "protocol/messages.h"
#include "protocol/worker_phase.h"
#include "recovery/restart_budget.h"

namespace convoy::recovery {

struct WorkerExit {
  membership::Failure failure;  ///< Its exit code is 0 if the worker has succeeded.
  bool was_killed = false;      ///< From outside, and not by a fault of its own.
  bool is_chaos = false;        ///< The launcher killed it for --chaos.
};

/// What the launcher sees of one worker process.
struct WorkerStatus {
  int pid = 0;
  std::string label;
  bool has_entered_loop = false;
  bool is_ready = false;  ///< It is in `job.steps` and not about to end, so it can be in a team.
  protocol::WorkerPhase phase = protocol::WorkerPhase::kSettingUp;
  std::int64_t steps = 0;       ///< The committed steps that it knows of, over all loops.
  std::int64_t generation = 0;  ///< The last generation in which it got the team's state, or 0.
  int rank = 0;                 ///< In that generation.
  protocol::TeamBroken last_break;
  std::optional<WorkerExit> exit;
};

struct NodeStatus {
  std::vector<std::optional<WorkerStatus>> slots;
  bool can_start = true;      ///< False while a pre-hook runs or the fork server is not ready.
  bool is_resumable = false;  ///< The script saves checkpoints.
};

/// What the launcher must do after a review. It also forgets every worker that had an `exit`.
struct PoolEffects {
  std::vector<WorkerExit> failures;  ///< For the event log.
  std::vector<std::string> warnings;
  std::vector<std::size_t> kill;   ///< Slots whose workers are no longer needed.
  std::vector<std::size_t> start;  ///< Slots that get a new worker.
  std::optional<membership::Event> event;
  TimePoint review_at = TimePoint::max();
};

/// Makes the decisions about one node's workers once the job has entered `job.steps`, where workers
/// outlive a generation. It is pure: the launcher or the simulation passes in the workers' status
/// and the time, and carries out the effects.
///
/// Each worker has a *slot*, which its replacement takes over. For each generation the node
/// *offers* the workers that are ready for the team. When that offer is out of date, the pool asks
/// for a regrouping.
class WorkerPool {
 public:
  WorkerPool(std::size_t slots, const membership::Policy& policy);

  /// Returns how many workers can be in the next team, and remembers which.
  int offer(const NodeStatus& node);
  /// The offered workers' process ids, in the order of their ranks.
  [[nodiscard]] const std::vector<int>& offered() const { return offered_; }

  /// `where` names this node in messages.
  void begin_generation(const membership::JobState& state, std::string where);
  void end_generation() { is_running_ = false; }
  [[nodiscard]] bool is_running() const { return is_running_; }
  /// A worker of the job has succeeded, so the pool starts no more replacements.
  void note_ending() { is_ending_ = true; }
  /// Makes the next review fail the job.
  void give_up(membership::Failure failure, const std::string& consequence = "the job failed");

  /// Call it whenever a worker or the generation has changed, and at the last `review_at`.
  PoolEffects review(const NodeStatus& node, TimePoint now);

  /// The most steps that any worker of this node has seen committed.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

 private:
  struct Slot {
    std::optional<WorkerStatus> worker;
    bool was_in_a_team = false;
    bool must_finish = false;  ///< Rank 0 died after the loop, so this slot reruns the final part.
    bool is_cancelled = false;
    Streak failures;
    int false_starts = 0;  ///< Workers in a row that ended before they reached the loop.
    TimePoint started_at;
    TimePoint start_at;  ///< The earliest time for its replacement.

    [[nodiscard]] bool is_ready() const { return worker && worker->is_ready && !is_cancelled; }
  };

  void on_success(Slot& slot, const WorkerStatus& worker, PoolEffects& effects);
  void on_failure(Slot& slot, const WorkerStatus& worker, TimePoint now, PoolEffects& effects);
  void charge_restart(Slot& slot, const membership::Failure& failure);
  void fill_slots(bool can_start, TimePoint now, PoolEffects& effects);
  [[nodiscard]] std::optional<std::string> reason_to_regroup();

  RestartBudget budget_;
  std::vector<Slot> slots_;
  std::string where_;
  std::int64_t generation_ = 0;
  std::vector<int> offered_;
  bool is_running_ = false;
  bool is_ending_ = false;
  bool is_resumable_ = false;
  bool has_reported_success_ = false;
  Streak breaks_;
  std::int64_t steps_ = 0;
  std::optional<std::int64_t> steps_at_success_;
  std::optional<std::int64_t> steps_of_last_leaver_;
  /// A script's error after it left the loop early, and the steps at that time.
  std::optional<std::pair<membership::Failure, std::int64_t>> last_error_;
  std::optional<membership::Failure> final_failure_;
};

}  // namespace convoy::recovery
