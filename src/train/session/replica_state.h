#pragma once

#include "recovery/recovery_plan.h"
#include "train/comm/group_membership.h"
#include "train/data/data_plan.h"
#include "train/session/training_session.h"
#include "train/state/position.h"

namespace convoy::train {

/// One worker's copy of what a `job.steps` loop trains, and how it is kept equal to the others'.
/// Everything here happens between steps.
///
/// A worker gets the state from a peer's memory, or else this node's snapshot, or else storage. One
/// worker, the *saver*, writes the whole checkpoint, so a save succeeds even if the team changes.
class ReplicaState {
 public:
  /// `run` holds the settings that a resume and every worker must share.
  ReplicaState(TrainingSession& session, GroupMembership& membership, StateAdapter adapter,
               Position run);

  /// All ranks call it together. Each rank gets the state with the highest step, or else the newest
  /// checkpoint's. With `compare` it also repairs ranks whose state differs from the majority's.
  void synchronize(bool compare);

  /// The team or the checkpoint is in a later loop of the script than this one.
  [[nodiscard]] bool is_passed() const { return is_passed_; }
  [[nodiscard]] bool has_state() const { return step_ >= 0; }
  [[nodiscard]] std::int64_t step() const { return step_; }
  void advance() { ++step_; }

  [[nodiscard]] bool is_saver() const { return is_saver_; }
  [[nodiscard]] bool is_save_due() const {
    return is_saver_ && session_.is_save_due(session_.policy().interval);
  }
  /// All ranks call it, but only the saver saves. Without `wait`, a failure to store is only a
  /// warning, since the state is safer in the workers' memory than it would be after a restart.
  void save(bool wait);
  /// The saver takes a snapshot if one is due. It needs no other rank for that.
  void take_snapshot_if_due();
  /// Readies memory for the saves.
  void prepare();
  void close();

 private:
  /// What the recovery plan needs of a worker, and what is checked beside it.
  struct Report : recovery::ReplicaReport {
    std::string run;
    std::string conditions;
    std::string host;
    std::string entries;  ///< A line for each tracked name, with the checksum of its plain values.
  };

  std::vector<Report> gather_reports(bool with_checksum);
  void check_settings(const Position& other, const char* whose) const;
  void check_conditions(const std::vector<Report>& reports, int source);
  void check_plain_values(const std::vector<Report>& reports, int source);
  void set_saver(bool is_saver);
  void begin(bool can_begin);
  std::function<void()> stage(const Stored& stored);
  void capture(Captured* captured) const;
  Checkpoints& claim_directory();

  TrainingSession& session_;
  GroupMembership& membership_;
  StateAdapter adapter_;
  Position run_;
  std::string conditions_;

  std::int64_t step_ = -1;
  std::int64_t saved_step_ = 0;
  bool is_passed_ = false;
  bool is_saver_ = false;
  bool has_told_of_conditions_ = false;
  bool has_told_of_values_ = false;
};

}  // namespace convoy::train
