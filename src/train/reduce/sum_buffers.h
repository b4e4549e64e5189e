#pragma once

#include "train/comm/communicator.h"
#include "train/comm/sum_tree.h"

namespace convoy::train {

/// Flat buffers of one type, with a slot for each partial sum that a worker holds at a time.
class SumBuffers {
 public:
  /// All ranks call it alike. The buffers must not outlive the communicator.
  static std::unique_ptr<SumBuffers> make(Communicator& ranks, std::int64_t count,
                                          const at::TensorOptions& options, int slots);
  virtual ~SumBuffers() = default;

  /// Carries out `moves`, and leaves the total in every worker's first slot. All workers must first
  /// fill their slots and then run some collective, which acts as a barrier. On an accelerator the
  /// sum is only enqueued.
  virtual void sum(const std::vector<SumMove>& moves) = 0;

  std::vector<at::Tensor> slots;
};

}  // namespace convoy::train
