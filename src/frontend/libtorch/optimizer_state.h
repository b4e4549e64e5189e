#pragma once

// LibTorch's optimizers as state dicts, with the keys that Python's have, and as strategies see
// them.

#include <convoy/state.h>
#include "train/compat/annotations.h"

namespace convoy::train {

struct InnerOptimizer;

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);
std::string class_name_of(torch::optim::Optimizer& optimizer);
InnerOptimizer inner_of(const std::shared_ptr<torch::optim::Optimizer>& optimizer);

/// The bytes of state that the optimizer's first step will create, if that step is still to come.
std::uint64_t state_bytes_to_come(torch::optim::Optimizer& optimizer);

/// An annotation that DistributedOptimizer puts on an optimizer that has a strategy. It means that
/// the optimizer's own state is incomplete without the strategy's.
struct UnderAStrategy {};

}  // namespace convoy::train
