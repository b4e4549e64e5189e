#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "train/comm/gloo.h"

namespace convoy::train {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

/// A process group whose CPU tensors go through the backend "convoy". An accelerator's backend is
/// registered beside it, so that its tensors reach NCCL or XCCL with nothing in between.
GroupPtr make_process_group(const StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout);

/// Gives the group NCCL for CUDA tensors. The code lies in a library of its own, loaded here, so
/// that one build of Convoy runs with CUDA and CPU builds of torch.
void add_nccl(c10d::ProcessGroup& group, std::chrono::milliseconds timeout);

}  // namespace convoy::train

/// The one entry of that library.
extern "C" void convoy_add_nccl(c10d::ProcessGroup& group, std::chrono::milliseconds timeout);
