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

/// What the optimizer will hold after its first step, if that is still to come.
std::uint64_t state_bytes_to_come(torch::optim::Optimizer& optimizer);

/// What a DistributedOptimizer with a strategy annotates its optimizer with. That optimizer's own
/// state is then not the whole.
struct UnderAStrategy {};

}  // namespace convoy::train
