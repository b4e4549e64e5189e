#pragma once

#include "train/comm/communicator.h"

namespace convoy::train {

/// Keeps modules' buffers, such as batch norm's statistics, independent of who ran which shard.
/// Every shard starts from the values that the step began with, and shard 0's new values win.
///
/// Each call takes the buffers anew, since a module may replace one in its forward pass.
class StepBuffers {
 public:
  using Tensors = std::vector<at::Tensor>;

  void begin_step(const Tensors& buffers);
  /// Goes back to the values at the step's start, and keeps the first shard's for `apply`.
  void after_shard(const Tensors& buffers, bool is_first);

  /// On the rank that ran shard 0, one character per buffer: '1' if that shard changed the buffer.
  [[nodiscard]] const std::string& changed() const { return changed_; }
  void share(Communicator& ranks, const std::string& changed);
  void apply(const Tensors& buffers) const;

 private:
  Tensors start_;
  std::string changed_;
  std::string new_values_;
};

}  // namespace convoy::train
