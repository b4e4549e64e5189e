#pragma once

#include <convoy/checkpoint_options.h>

#include "train/state/captured.h"
#include "train/state/checkpoint_peers.h"
#include "train/state/save_policy.h"

namespace convoy::train {

/// One directory's checkpoints as a worker uses them: the core of Checkpointer and of the loops, in
/// both languages. All ranks of the group call each method together, apart from `prepare` once the
/// directory is claimed, `wait` and `close`.
class Checkpoints {
 public:
  /// Without a group, this process works alone.
  Checkpoints(const std::string& url, const CheckpointOptions& options, GroupPtr group);
  /// For ranks that save independently, and that may change. They call `follow_team` and `confirm`
  /// in place of `claim` and `wait`.
  Checkpoints(const std::string& url, const CheckpointOptions& options,
              std::shared_ptr<checkpoint::Peers> team);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints();

  [[nodiscard]] const std::string& url() const { return directory_.url(); }
  [[nodiscard]] int keep() const { return options_.keep; }
  checkpoint::Peers& peers() { return *links().callers; }

  /// Claims the directory, so that only this job saves there. The first `save` or `prepare` also
  /// does so. With `mirrors`, a job of several nodes sends its snapshots to the next node.
  void claim(bool mirrors = false);
  checkpoint::SnapshotSurvey survey();
  // These four are as in checkpoint::Saver.
  void follow_team(const checkpoint::SaverTeam& team);
  checkpoint::Saver::Outcome confirm();
  [[nodiscard]] bool is_unconfirmed() const { return saver_ && saver_->is_unconfirmed(); }
  [[nodiscard]] std::int64_t claim_number() const { return saver_ ? saver_->claim_number() : 0; }

  void prepare(const StateAdapter& adapter);
  void save(std::int64_t step, const StateAdapter& adapter, bool may_overlap = false);
  /// These are as in checkpoint::Saver. Each rank asks alone whether it can take a snapshot.
  bool can_take_snapshot(const std::function<StateAdapter()>& adapter);
  void take_snapshot(std::int64_t step, const StateAdapter& adapter);
  void keep_snapshot() {
    if (saver_) saver_->keep_snapshot();
  }
  bool take_dropped() { return saver_ && saver_->take_dropped(); }
  bool has_failed() { return saver_ && saver_->has_failed(); }
  void wait();
  [[nodiscard]] bool is_last_committed() const { return !saver_ || saver_->is_last_committed(); }
  /// From now on it works among the ranks of this group, which all call it and then `claim`.
  void move_to(const GroupPtr& group);
  /// Pins the checkpoints that this position keeps by name.
  void pin_kept(const std::string& position) const;
  /// Finishes storing, and gives up the directory and the memory.
  void close();

  checkpoint::Loaded load(const StateAdapter& adapter,
                          std::optional<std::int64_t> step = std::nullopt);

  /// Returns the manifest, without its parts, of the checkpoint that `load` would choose. Stored
  /// files are checked, since `load` would pass over a damaged checkpoint.
  std::optional<checkpoint::Manifest> peek();
  /// Returns the step of the newest pinned checkpoint for whose position `is_wanted` holds.
  std::optional<std::int64_t> find_pinned(const std::function<bool(const std::string&)>& is_wanted);
  /// Does nothing unless that checkpoint is stored.
  void pin(const checkpoint::Id& id) const;

  std::string resume_from;  ///< See checkpoint::LoadOptions.
  /// See checkpoint::LoadOptions. It is used if `shares_loads` is set, or storage is remote.
  decltype(checkpoint::LoadOptions::share_parts) share_parts;
  bool shares_loads = false;
  /// The rank and size whose state a process without a group loads.
  std::optional<std::pair<int, int>> loads_as;

 private:
  void make_saver(const checkpoint::SaverTeam& team);
  CheckpointPeers& links();
  checkpoint::Saver::Capture capture_by(const StateAdapter& adapter);

  checkpoint::Directory directory_;
  CheckpointOptions options_;
  GroupPtr group_;
  GroupPtr moved_to_;
  std::optional<CheckpointPeers> links_;
  std::set<checkpoint::Id> damaged_;
  std::unique_ptr<checkpoint::Saver> saver_;
  bool is_independent_ = false;
  bool is_prepared_ = false;
  pid_t owner_;
};

}  // namespace convoy::train
