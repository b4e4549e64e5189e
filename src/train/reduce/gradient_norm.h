#pragma once

// The gradients' joint 2-norm, and clipping by it. Stored runs rely on the order of these sums.

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <vector>

namespace convoy::train {

/// Leaves out the parameters that have no gradient.
std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& parameters);

/// The 2-norm, in at least float32.
at::Tensor norm_of(const at::Tensor& tensor);

/// Returns the `norm_of` a parameter's gradient, if that has been computed already.
using KnownNorm = std::function<std::optional<double>(const at::Tensor& parameter)>;

/// The norm of the gradients' norms.
at::Tensor gradient_norm(const std::vector<at::Tensor>& parameters, const KnownNorm& known = {});

/// What gradients whose joint norm is `norm` are multiplied by, so that it is at most `max_norm`.
at::Tensor clipping_factor(const at::Tensor& norm, double max_norm);

/// Scales gradients whose joint norm is `norm`, so that it is at most `max_norm`.
void limit_norm(const std::vector<at::Tensor>& gradients, const at::Tensor& norm, double max_norm);

/// Returns the norm before clipping.
at::Tensor clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm);

}  // namespace convoy::train
