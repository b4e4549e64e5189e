#pragma once

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "train/comm/gloo.h"

namespace convoy::train {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

/// A group on this store has its rank and size, but reaches no other rank: its collectives throw.
class UnsharedStore : public c10d::HashStore {};

class Backend;
class GroupMembership;

/// Every process group of the backend "convoy". As the default group, it follows the team of
/// `job.steps`: its rank and size are those of the present generation, and a collective
/// throws TeamChanged if a worker is lost.
class ElasticProcessGroup : public c10d::ProcessGroup {
 public:
  ElasticProcessGroup(const StorePtr& store, int rank, int size, std::chrono::milliseconds timeout);

  int getRank() const override;
  int getSize() const override;

  /// Sends an accelerator's tensors straight to `backend`, or to Gloo if that is null.
  void add_device(at::DeviceType type, const BackendPtr& backend);
  /// Aborts that backend, so that a later shutdown waits for no other rank.
  void abort_on_device();
  void follow(const std::shared_ptr<GroupMembership>& membership);

  /// Returns null for a group of another backend.
  static Backend* backend_of(const GroupPtr& group);

 private:
  /// While the group follows a team, the accelerator's tensors go through Convoy's Backend too.
  void follow_on_device(bool follows);

  Backend* backend_;
  std::optional<std::pair<at::DeviceType, BackendPtr>> device_;
};

/// Returns an ElasticProcessGroup, which carries only CPU tensors so far.
GroupPtr make_process_group(const StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout);

}  // namespace convoy::train
