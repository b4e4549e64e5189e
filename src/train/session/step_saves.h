#pragma once

#include "recovery/step_decision.h"
#include "train/session/state_transfer.h"
#include "train/session/step_state.h"
#include "train/session/training_session.h"

namespace convoy::train {

class TeamPeers;

/// The checkpoints and snapshots of `job.steps`. Each worker takes an equal part of the state, and
/// stores it without waiting for the others. So a part outlives its worker, and a save outlives its
/// team. One worker, the *saver*, holds the claim on the directory, and says when a save is due.
///
/// All ranks call these methods together, between steps, unless a comment says otherwise. They
/// throw TeamLost if the team breaks. Without a checkpoint directory they do nothing.
class StepSaves {
 public:
  /// What a worker knows of the saves so far. A new team pools that.
  struct Status {
    std::int64_t claim = 0;
    std::int64_t saved_step = -1;
    bool is_owed = false;  ///< A save has begun, and it is not known to be committed.

    void merge(const Status& other);
  };

  StepSaves(TrainingSession& session, GroupMembership& membership, StepState& state,
            StateTransfer& transfer);

  /// Claims the directory, and loads the newest snapshot or checkpoint.
  TrainingSession::Resumed resume(bool is_saver);

  // These six need no other rank.
  [[nodiscard]] bool is_saver() const { return is_saver_; }
  [[nodiscard]] Status status() const;
  void follow_team(bool is_saver, const Status& status);
  /// The last step that is stored or being stored.
  [[nodiscard]] std::int64_t last_step() const { return saving_.value_or(status_.saved_step); }
  void add_to(recovery::StepVote& vote);
  /// For a worker that stops: the saver stores the whole state, unless that is saved already.
  void save_alone();

  /// Saves or takes a snapshot, as decided. A failure to store is only a warning, since the state
  /// is safer in the workers' memory than it would be after a restart.
  void follow(const recovery::StepDecision& decision);
  /// The same for a save that is due at once.
  void save();
  /// Returns once the present step is committed in storage, or throws the reason on all ranks.
  void save_and_wait();

  /// Makes the save that the session's SaveRequests ask for, and waits for it.
  void save_as_requested();
  /// Loads the checkpoint that the state's `roll_back_to` names.
  void roll_back();

  /// Finishes this worker's part, and gives up the directory. It needs no other rank.
  void close();

 private:
  [[nodiscard]] StateAdapter adapter() const;
  void wait_for_absent_nodes(bool is_saver);
  void join_team(bool claims_in_background);
  void begin_save();
  /// Learns whether the running save has ended.
  void confirm();
  void wait();

  TrainingSession& session_;
  GroupMembership& membership_;
  StepState& state_;
  std::shared_ptr<TeamPeers> peers_;

  bool is_saver_ = false;
  Status status_;
  std::optional<std::int64_t> saving_;  ///< The step that is being stored.
  std::int64_t generation_ = -1;        ///< Of the team that the Saver follows.
  bool is_prepared_ = false;
};

}  // namespace convoy::train
