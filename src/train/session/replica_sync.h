#pragma once

#include "recovery/recovery_plan.h"
#include "train/session/step_saves.h"

namespace convoy::train {

/// Gives all workers of `job.steps` the same state. Everything here happens between steps.
///
/// A worker gets the state from its peers' memory, or else from snapshots, or else from storage.
/// The workers of a sharded model all start together, so they only ever load.
class ReplicaSync {
 public:
  /// `model_tensors` returns this worker's parameters and buffers. A transfer leaves out those that
  /// have the right values already.
  ReplicaSync(TrainingSession& session, GroupMembership& membership, StepState& state,
              std::function<std::vector<at::Tensor>()> model_tensors);

  /// All ranks call it together. Each rank gets the state with the highest step, or else the newest
  /// checkpoint's. With `compare` it also repairs ranks whose state differs from the majority's.
  /// `before_transfer` runs on all ranks if some will pull the state while the others train on. May
  /// throw TeamLost.
  void synchronize(bool compare, const std::function<void()>& before_transfer = [] {});

  /// The team or the checkpoint is in a later loop of the script than this one.
  [[nodiscard]] bool is_passed() const { return is_passed_; }
  /// Returns the ranks that may still be pulling the state from the last `synchronize`, and so
  /// should get few shards in the next step. It returns that once, and otherwise an empty list.
  std::vector<bool> take_pulling() { return std::exchange(pulling_, {}); }
  /// All ranks have met since the last `synchronize`, so none pulls any more.
  void end_transfer() { transfer_.stop_serving(); }

  StepSaves& saves() { return saves_; }

 private:
  /// What the recovery plan needs of a worker, and what is checked beside it.
  struct Report : recovery::ReplicaReport {
    StepSaves::Status saves;
    std::string requests;
    std::string run;
    std::string conditions;
    std::string host;
    std::string entries;  ///< A line for each tracked name, with the checksum of its plain values.
  };

  std::vector<Report> gather_reports(bool with_checksum);
  void begin(const recovery::RecoveryPlan& plan, bool can_begin);
  void warn_of_differences(const std::vector<Report>& reports, const recovery::RecoveryPlan& plan);
  void check_plain_values(const std::vector<Report>& reports, int source);
  void transfer(const recovery::RecoveryPlan& plan, bool is_joining);

  TrainingSession& session_;
  GroupMembership& membership_;
  StepState& state_;
  std::function<std::vector<at::Tensor>()> model_tensors_;
  StateTransfer transfer_;
  StepSaves saves_;

  std::vector<bool> pulling_;
  bool is_passed_ = false;
  bool has_told_of_values_ = false;
};

}  // namespace convoy::train
