#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace convoy::train {

class Exchange;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool sparse_gradient = false;
};

/// One rank's copy of a model. A tied tensor is listed once.
struct Replica {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
};

/// Throws on every rank, naming the first tensor or setting that differs between ranks.
void check_same_everywhere(Exchange& exchange, const Replica& replica, const std::string& settings);

/// Gives every rank the values of rank 0.
void copy_from_first_rank(Exchange& exchange, const Replica& replica);

}  // namespace convoy::train
