#pragma once

#include <ATen/core/Tensor.h>

#include "base/error.h"

namespace convoy::train {

/// The type in which a parameter's gradient is stored and summed: its `grad_dtype`, or its own type
/// where `grad_dtype` allows any.
inline at::ScalarType gradient_type(const at::Tensor& parameter) {
  return parameter.grad_dtype().value_or(parameter.scalar_type());
}

inline at::TensorOptions gradient_options(const at::Tensor& parameter) {
  return parameter.options().dtype(gradient_type(parameter));
}

inline std::size_t gradient_bytes(const at::Tensor& parameter) {
  return static_cast<std::size_t>(parameter.numel()) * c10::elementSize(gradient_type(parameter));
}

/// The ranks must agree on a gradient's type before any of them has it. This throws for a gradient
/// that would otherwise be converted without notice.
inline void check_gradient_type(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined() || gradient.scalar_type() == parameter.scalar_type() ||
      parameter.grad_dtype()) {
    return;
  }
  fail_invalid("a ", parameter.dtype().name(), " parameter with grad_dtype None got a ",
               gradient.dtype().name(), " gradient. Set its grad_dtype to the type to sum in");
}

}  // namespace convoy::train
