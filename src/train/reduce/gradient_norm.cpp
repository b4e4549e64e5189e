#include "train/reduce/gradient_norm.h"

#include <ATen/ATen.h>

#include "base/error.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

at::ScalarType type_of_sum(const at::Tensor& tensor) {
  return at::promote_types(tensor.scalar_type(), at::kFloat);
}

}  // namespace

std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) gradients.push_back(parameter.grad());
  }
  return gradients;
}

at::Tensor norm_of(const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, std::nullopt, false, type_of_sum(tensor));
}

at::Tensor gradient_norm(const std::vector<at::Tensor>& parameters, const KnownNorm& known) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> norms;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined()) continue;
    const std::optional<double> value = known ? known(parameter) : std::nullopt;
    const at::Tensor norm =
        value ? at::scalar_tensor(*value, c10::toRealValueType(type_of_sum(gradient)))
              : norm_of(gradient.is_sparse() ? raw_values_of(gradient.coalesce()) : gradient);
    norms.push_back(norms.empty() ? norm : norm.to(norms[0].device()));
  }
  return norms.empty() ? at::zeros({}) : at::linalg_vector_norm(at::stack(norms));
}

at::Tensor clipping_factor(const at::Tensor& norm, double max_norm) {
  return at::clamp_max(max_norm / (norm + 1e-6), 1.0);
}

void limit_norm(const std::vector<at::Tensor>& gradients, const at::Tensor& norm, double max_norm) {
  if (!(max_norm > 0)) fail_invalid("clip_norm must be above 0");
  const at::NoGradGuard no_grad;
  const at::Tensor scale = clipping_factor(norm, max_norm);
  for (const at::Tensor& gradient : gradients) gradient.mul_(scale.to(gradient.device()));
}

at::Tensor clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm) {
  at::Tensor norm = gradient_norm(parameters);
  limit_norm(gradients_of(parameters), norm, max_norm);
  return norm;
}

}  // namespace convoy::train
