#pragma once

#include <ATen/core/Tensor.h>

#include "base/clock.h"
#include "protocol/messages.h"
#include "train/comm/gloo.h"
#include "train/comm/sum_tree.h"

namespace convoy::train {

using protocol::Assignment;

/// Flat buffers of one type for a worker's stack of spans.
class SumBuffers {
 public:
  virtual ~SumBuffers() = default;

  /// Follows the moves, and leaves the total in every worker's first slot. All workers have filled
  /// their slots, and have met since.
  virtual void sum(const std::vector<SumMove>& moves) = 0;

  std::vector<at::Tensor> slots;
};

/// One generation's communicator. Every wait can be interrupted, and a fault of a peer or of the
/// network is an Error of the kind kPeerLost or kTimeout. After either, the link is of no more use:
/// destroying it does not block, and nothing that it leaves behind touches the caller's tensors.
class Link {
 public:
  virtual ~Link() = default;

  /// Texts of up to `usual` bytes, which is the same on all ranks, take one round.
  virtual std::vector<std::string> gather(const std::string& text, std::size_t usual) = 0;
  virtual void broadcast(std::byte* data, std::size_t bytes, int root) = 0;
  virtual void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) = 0;
  /// All ranks call it alike. The buffers must not outlive the link.
  virtual std::unique_ptr<SumBuffers> make_buffers(std::int64_t count,
                                                   const at::TensorOptions& options, int slots) = 0;
};

/// For a team on one machine's CPU.
std::unique_ptr<Link> link_by_memory(const Assignment& place, Duration timeout);

/// By Gloo, and NCCL for a CUDA device. Without `store`, the team meets at that of its place.
std::unique_ptr<Link> link_by_network(const Assignment& place, const StorePtr& store,
                                      at::Device device, Duration timeout);

}  // namespace convoy::train
