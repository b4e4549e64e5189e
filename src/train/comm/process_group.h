#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "train/comm/gloo.h"

namespace convoy::train {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

class Backend;

/// Every process group of the backend "convoy". As the default group, it follows the team of
/// `job.steps`: its rank and size are those of the present generation, and a collective on CPU
/// tensors throws TeamChanged if a worker is lost.
class ElasticProcessGroup : public c10d::ProcessGroup {
 public:
  ElasticProcessGroup(const StorePtr& store, int rank, int size, std::chrono::milliseconds timeout);

  int getRank() const override;
  int getSize() const override;

  /// Returns null for a group of another backend.
  static Backend* backend_of(const GroupPtr& group);

 private:
  Backend* backend_;
};

/// A process group whose CPU tensors go through the backend "convoy". An accelerator's backend is
/// registered beside it, so that its tensors reach NCCL or XCCL with nothing in between.
GroupPtr make_process_group(const StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout);

/// Gives the group NCCL for CUDA tensors. The code lies in a library of its own, loaded here, so
/// that one build of Convoy runs with CUDA and CPU builds of torch.
void add_nccl(c10d::ProcessGroup& group, std::chrono::milliseconds timeout);

}  // namespace convoy::train

/// The only entry point of the NCCL library that `add_nccl` loads.
extern "C" void convoy_add_nccl(c10d::ProcessGroup& group, std::chrono::milliseconds timeout);
