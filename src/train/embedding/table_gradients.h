#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <span>

namespace convoy::train {

/// Gradients for one table, on the CPU.
struct TableGradient {
  std::string table;
  at::Tensor keys;  ///< Undefined for a dense table.
  at::Tensor values;
};

/// Returns one gradient for each table, in which no key repeats.
std::vector<TableGradient> coalesce(const std::vector<TableGradient>& gradients);

/// Removes the gradients of these tables, and returns them.
std::vector<TableGradient> split_off(std::vector<TableGradient>& gradients,
                                     const std::set<std::string>& tables);

/// Keeps the tables' gradients of backward passes for an optimizer's update, as a parameter's
/// `grad` does. A backward pass may add them on another thread.
struct HeldGradients {
  /// Repeated keys are added up now and then, so that the memory does not grow with the passes.
  void add(std::vector<TableGradient> more);
  std::vector<TableGradient> take();
  /// Takes those of the tables, unless they came through the optimizer's own `backward`.
  std::vector<TableGradient> give_up(const std::set<std::string>& wanted);
  /// Drops all if the script has cleared the parameters' gradients since, as `model.zero_grad`
  /// does.
  void drop_if_cleared();
  [[nodiscard]] bool is_empty();

  // The optimizer's thread uses these between backward passes, and needs no lock for that.
  std::set<std::string> tables;  ///< It takes their gradients from every backward pass.
  std::function<bool()> has_parameter_gradients;
  bool is_from_own_backward = false;
  std::vector<TableGradient> gradients;
  std::int64_t passes = 0;

 private:
  std::mutex mutex_;
  bool had_parameter_gradients_ = false;
};

/// Keys of any integer type as contiguous int64 on the CPU.
at::Tensor keys_on_host(const at::Tensor& keys);
at::Tensor floats_on_host(const at::Tensor& values);

template <typename T>
std::span<T> span_of(const at::Tensor& tensor) {
  return {static_cast<T*>(tensor.data_ptr()), static_cast<std::size_t>(tensor.numel())};
}

}  // namespace convoy::train
