#pragma once

// Named tensors as Python passes them.

#include <tuple>

#include "train/reduce/replica.h"

namespace convoy::train {

/// Each with its name, and whether its gradient is sparse.
using Described = std::vector<std::tuple<std::string, at::Tensor, bool>>;
using ListDescribed = std::function<Described()>;

inline std::vector<NamedTensor> named(const Described& described) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(described.size());
  for (const auto& [name, tensor, sparse] : described) tensors.push_back({name, tensor, sparse});
  return tensors;
}

}  // namespace convoy::train
