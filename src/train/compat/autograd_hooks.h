#pragma once

// All that data parallelism needs of autograd's internals, which change between torch versions.

#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>

namespace convoy::train {

/// Calls `action` whenever a backward pass has added to the parameter's gradient. The parameter
/// may be frozen when the hook is made.
class GradientHook {
 public:
  GradientHook(const at::Tensor& parameter, std::function<void()> action);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  /// False once the parameter has changed its type or device, which drops its hooks.
  [[nodiscard]] bool is_attached_to(const at::Tensor& parameter) const;

 private:
  struct Attachment;
  std::unique_ptr<Attachment> attachment_;
};

/// Differs for each backward pass of the process. It is -1 outside of one.
int backward_id();
bool inside_backward();
/// Whether this thread is in a backward pass with `retain_graph`.
bool is_graph_kept();

/// Calls `action` when the running backward pass ends. Where that is nested in another, as under
/// reentrant checkpointing, it waits for the outermost.
void at_end_of_backward(std::function<void()> action);

/// The edge by which a gradient reaches the tensor. `torch::autograd::grad` takes no edges.
inline torch::autograd::Edge gradient_edge_of(const at::Tensor& tensor) {
  return torch::autograd::impl::gradient_edge(tensor);
}

}  // namespace convoy::train
