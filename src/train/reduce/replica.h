#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace convoy::train {

class Exchange;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool sparse_gradient = false;
};

/// What a strategy asks of the reduction of gradients.
struct Traffic {
  bool is_held = false;                     ///< Backward only accumulates.
  std::optional<at::ScalarType> wire_type;  ///< Gradients of a wider type are sent as this type.
  bool avoids_overlap = false;  ///< With unused parameters, nothing travels before backward ends.
};

/// One rank's copy of a model. A tied tensor is listed once.
struct Replica {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
  /// Lists the buffers as they are now, in a language whose modules can replace them.
  std::function<std::vector<NamedTensor>()> current_buffers;
};

Replica replica_of(const torch::nn::Module& module);

/// Throws on every rank, naming the first tensor or setting that differs between ranks.
void check_same_everywhere(Exchange& exchange, const Replica& replica, const std::string& settings);

/// Describes the first line in which the ranks' texts differ. Returns nothing if they are equal.
std::optional<std::string> first_difference(const std::vector<std::string>& texts);

/// Gives every rank the values of rank 0.
void copy_from_first_rank(Exchange& exchange, const Replica& replica);

}  // namespace convoy::train
