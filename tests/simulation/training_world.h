#pragma once

// A World whose nodes also run `job.steps`. The production WorkerPool, `plan_recovery` and
// `decide_step` make every decision. Only the processes and their collectives are models.

#include "recovery/recovery_plan.h"
#include "recovery/step_decision.h"
#include "recovery/worker_pool.h"
#include "simulation/world.h"

namespace convoy::simulation {

class TrainingWorld : public World {
 public:
  using World::World;

  /// Kills the worker in that slot of that machine, if there is one.
  void kill_worker(int machine, std::size_t slot, int exit_code);
  /// The script's loop ends once this many steps are committed.
  void set_last_step(std::int64_t step) { last_step_ = step; }

  [[nodiscard]] std::int64_t commits() const { return commits_; }
  [[nodiscard]] std::int64_t highest_step() const { return highest_step_; }
  [[nodiscard]] std::int64_t redone_steps() const { return redone_steps_; }
  [[nodiscard]] std::int64_t uneven_regroupings() const { return uneven_regroupings_; }

 private:
  enum class Point : std::uint8_t { kReport, kState, kCommit, kEnd };
  struct Trainer;
  /// What one rank brings to a collective.
  struct Arrival {
    Trainer* trainer = nullptr;
    Point point = Point::kReport;
    recovery::ReplicaReport report;
    std::int64_t updates = 0;
    recovery::StepVote vote;
  };
  using Arrivals = std::vector<Arrival>;
  struct Team {
    std::int64_t generation = 0;
    Arrivals arrivals;  ///< By rank, for the collective that is under way.
    bool is_broken = false;
    bool has_lost_a_worker = false;
  };
  struct Trainer {
    Process* node = nullptr;
    recovery::WorkerStatus status;
    recovery::ReplicaReport replica;
    std::int64_t updates = 0;       ///< Stands for the weights: how many updates they have had.
    std::int64_t highest_held = 0;  ///< The step count after its last own update.
    Team* team = nullptr;
    int rank = 0;
    std::optional<std::pair<Team*, int>> assignment;  ///< One that it has yet to follow.
    std::optional<Point> waits_at;
    int turn = 0;  ///< Grows whenever it moves on, which cancels what was scheduled before.
  };
  struct Host {
    std::vector<Trainer*> slots;
    std::optional<recovery::WorkerPool> pool;
    std::int64_t last_committing_generation = 0;
  };

  // The launcher.
  std::optional<int> offer_workers(Process& node, bool is_live) override;
  void on_effect(Process& node, const Effect& any) override;
  void on_end(Process& node) override;
  void begin_generation(Process& node, const effect::StartWorkers& start);
  recovery::WorkerPool& pool_of(Process& node);
  recovery::NodeStatus status_of(Process& node);
  void review(Process& node);
  void spawn(Process& node, std::size_t slot);
  void end_worker(Trainer& trainer, int exit_code);

  // A worker.
  void later(Trainer& trainer, Duration delay, std::function<void()> action);
  void join_next_team(Trainer& trainer);
  void leave_team(Trainer& trainer);
  void give_up_wait(Trainer& trainer);
  void gather(Trainer& trainer, Point point);
  void go_on(Trainer& trainer, const Arrivals& all);
  void recover(Trainer& trainer, const Arrivals& all);
  void begin_step(Trainer& trainer);
  void end_step(Trainer& trainer, const Arrivals& all);
  void check_step(const Team& team);

  std::deque<Trainer> trainers_;
  std::map<Process*, Host> hosts_;
  std::map<std::pair<std::string, std::int64_t>, Team> teams_;  ///< By run and generation.
  std::int64_t stored_step_ = 0;
  std::int64_t last_step_ = INT64_MAX;
  std::int64_t commits_ = 0;
  std::int64_t highest_step_ = 0;
  std::int64_t redone_steps_ = 0;
  std::int64_t uneven_regroupings_ = 0;
};

}  // namespace convoy::simulation
