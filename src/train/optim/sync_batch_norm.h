#pragma once

#include "train/comm/process_group.h"

namespace convoy::train {

/// What `at::batch_norm` takes in training. All but the input may be undefined.
struct BatchNormCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double epsilon = 0;
};

inline at::Tensor given(const std::optional<at::Tensor>& tensor) {
  return tensor.value_or(at::Tensor());
}

/// Batch norm by the statistics of all ranks' batches, which may differ in size. All ranks call it
/// together, and later run its backward pass together.
at::Tensor sync_batch_norm(const GroupPtr& group, const BatchNormCall& call);

}  // namespace convoy::train
