#pragma once

#include <memory>
#include <vector>

#include "train/backend/process_group.h"
#include "train/parallel/replica.h"

namespace convoy::train {

class Reducer;

/// What DistributedOptimizer does to gradients, in both languages.
class OptimizerReduction {
 public:
  explicit OptimizerReduction(GroupPtr group);
  ~OptimizerReduction();

  /// Names the optimizer's parameters. Those under no DataParallel are this object's to keep
  /// equal, and new ones get rank 0's values. Every rank must call it alike.
  void follow(const std::vector<NamedTensor>& parameters);

  /// Averages the gradients of those parameters, and any that a DataParallel has only accumulated.
  void reduce();

 private:
  GroupPtr group_;
  std::vector<NamedTensor> all_;
  std::vector<NamedTensor> loose_;
  std::unique_ptr<Reducer> reducer_;
};

/// Scales the gradients so that their joint 2-norm is at most `max_norm`. Returns the norm before.
at::Tensor clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm);

}  // namespace convoy::train
