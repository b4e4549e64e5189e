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
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints();

  [[nodiscard]] const std::string& url() const { return directory_.url(); }
  [[nodiscard]] int keep() const { return options_.keep; }
  checkpoint::Peers& peers() { return *links().callers; }

  /// Claims the directory, so that only this job saves there. The first `save` or `prepare` also
  /// does so. A generation of 0 means the generation in which this process started.
  void claim(std::int64_t generation = 0);
  void prepare(const StateAdapter& adapter);
  void save(std::int64_t step, const StateAdapter& adapter);
  bool has_failed() { return saver_ && saver_->has_failed(); }
  void wait();
  /// Finishes storing, and gives up the directory and the memory.
  void close();

  checkpoint::Loaded load(const StateAdapter& adapter,
                          std::optional<std::int64_t> step = std::nullopt);

 private:
  CheckpointPeers& links();

  checkpoint::Directory directory_;
  CheckpointOptions options_;
  GroupPtr group_;
  std::optional<CheckpointPeers> links_;
  std::set<checkpoint::Id> damaged_;
  std::unique_ptr<checkpoint::Saver> saver_;
  pid_t owner_;
};

}  // namespace convoy::train
