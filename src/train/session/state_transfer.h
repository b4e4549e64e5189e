#pragma once

#include "train/comm/group_membership.h"
#include "train/session/unchanged_tensors.h"

namespace convoy::train {

class PartServer;

/// Sends the parts of a state from the workers that have them to those that need them.
class StateTransfer {
 public:
  explicit StateTransfer(GroupMembership& membership);
  StateTransfer(const StateTransfer&) = delete;
  StateTransfer& operator=(const StateTransfer&) = delete;
  ~StateTransfer();

  /// All ranks call it together, each with the parts that it offers. Returns all parts on the ranks
  /// that `receivers` names. May throw TeamLost.
  std::vector<checkpoint::Image> run(std::vector<checkpoint::Image> own,
                                     const std::vector<bool>& receivers);

  /// Between machines, a receiver pulls from all sources at once, on connections that the job's
  /// token authenticates. A source then returns from `run` at once, and serves in the background.
  [[nodiscard]] bool is_in_background() const;
  /// Call it once all ranks have met again.
  void stop_serving();

 private:
  GroupMembership& membership_;
  std::unique_ptr<PartServer> server_;
};

/// Copies one of `parts` equal parts of a state. If some tensors are `unchanged`, it leaves them
/// out, and the state has one more part, which each receiver makes with `image_of_unchanged`.
checkpoint::Image image_of(Captured& captured, int part, int parts,
                           const std::vector<UnchangedTensor>& unchanged);
checkpoint::Image image_of_unchanged(Captured& own, int parts,
                                     const std::vector<UnchangedTensor>& unchanged);

}  // namespace convoy::train
