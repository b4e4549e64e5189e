#include "train/reduce/gradient_norm.h"

#include <ATen/ATen.h>

#include "base/error.h"
#include "train/compat/tensors.h"

namespace convoy::train {

std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) gradients.push_back(parameter.grad());
  }
  return gradients;
}

at::Tensor norm_of(const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, std::nullopt, false,
                                at::promote_types(tensor.scalar_type(), at::kFloat));
}

at::Tensor gradient_norm(const std::vector<at::Tensor>& parameters) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> norms = gradients_of(parameters);
  for (at::Tensor& each : norms)
    each = norm_of(each.is_sparse() ? raw_values_of(each.coalesce()) : each).to(norms[0].device());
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
