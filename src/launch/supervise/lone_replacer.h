#pragma once

#include <list>

#include "launch/record/recorder.h"
#include "launch/snapshots/snapshot_cache.h"
#include "recovery/lone_replacement.h"

namespace convoy::launch {

/// Replaces single processes in one attempt of a job with parameter servers. It asks a
/// recovery::LoneReplacement about each failure, as LiveWorkers asks a recovery::WorkerPool.
class LoneReplacer {
 public:
  /// What the Supervisor shares with it.
  struct Context {
    Logs& logs;
    Recorder& recorder;
    SnapshotCache& snapshots;
    std::list<Worker>& workers;
    const std::string& where;
  };

  LoneReplacer(const Context& context, const membership::Policy& policy,
               const membership::JobState& state)
      : context_(context), decisions_(policy, state) {}

  void on_message(const Worker& worker, Report& report);
  /// Removes the failed processes that may be replaced alone, and plans their replacements. It
  /// stops for good at the first failure for which all have to restart.
  void review();

  /// Whether a replacement is waiting to be started.
  [[nodiscard]] bool has_plans() const { return !plans_.empty(); }
  std::vector<WorkerPlan> take_plans() { return std::exchange(plans_, {}); }
  [[nodiscard]] int replacements() const { return replacements_; }

 private:
  Context context_;
  recovery::LoneReplacement decisions_;
  std::vector<WorkerPlan> plans_;
  int replacements_ = 0;
  bool has_given_up_ = false;
};

}  // namespace convoy::launch
