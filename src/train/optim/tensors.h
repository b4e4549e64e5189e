#pragma once

// What several units do with tensors.

#include "train/optim/update_stage.h"
#include "train/reduce/buckets.h"

namespace convoy::train {

/// Gives tensors other values and gradients until it ends. They stay the same objects, so an
/// optimizer or a module that holds them works on the others.
class Substitution {
 public:
  Substitution() = default;
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution() { end(); }

  void put(const at::Tensor& tensor, const at::Tensor& values, const at::Tensor& gradient);
  void end() noexcept;

 private:
  struct Original {
    at::Tensor tensor;
    at::Tensor values;
    at::Tensor gradient;
  };
  std::vector<Original> originals_;
};

/// Makes each tensor its mean over the ranks.
void average_over_ranks(Exchange& exchange, const TensorList& tensors);

/// The 2-norm, in at least float32.
at::Tensor norm_of(const at::Tensor& tensor);

/// The gradient of parameter `index`. Throws, naming it and the switch, if that is sparse.
const at::Tensor& dense_gradient(const UpdateContext& context, std::size_t index, const char* name);

/// A copy of `state.own[name]` that is like `like`, if the state has it. `type` overrides that
/// tensor's type.
at::Tensor own_copy(const StageState& state, const std::string& name, const at::Tensor& like,
                    std::optional<at::ScalarType> type = std::nullopt);

double number_in(const StageState& state, const std::string& name, double otherwise = 0);

}  // namespace convoy::train
