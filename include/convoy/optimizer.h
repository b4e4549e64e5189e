#pragma once

#include <convoy/job.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <optional>

namespace convoy {
namespace train {
class OptimizerReduction;
}

/// How to train. The default averages gradients over the ranks, once a step.
struct Strategy {};

/// Steps any optimizer with gradients that are equal on all ranks.
///
/// Parameters under a DataParallel have been averaged during backward. All others are averaged
/// here, and get rank 0's values at construction, which all ranks therefore do together.
class DistributedOptimizer {
 public:
  explicit DistributedOptimizer(std::shared_ptr<torch::optim::Optimizer> optimizer,
                                const Strategy& strategy = {});

  template <std::derived_from<torch::optim::Optimizer> Inner>
  explicit DistributedOptimizer(Inner optimizer, const Strategy& strategy = {})
      : DistributedOptimizer(std::make_shared<Inner>(std::move(optimizer)), strategy) {}

  /// A whole step: backward, reduction, clipping, update, and clearing the gradients.
  void minimize(const at::Tensor& loss, std::optional<double> clip_norm = std::nullopt);

  void backward(const at::Tensor& loss);
  /// Makes the gradients equal on all ranks. The next two begin with it; twice does no harm.
  void reduce_gradients();
  /// Limits the joint 2-norm of the reduced gradients, and returns what it was.
  at::Tensor clip_gradients(double max_norm);
  void step();
  void zero_grad(bool set_to_none = true);

  /// The wrapped optimizer, for schedulers and for `torch::save`.
  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  operator torch::optim::Optimizer&() const { return *optimizer_; }  // NOLINT(*-explicit-*)

 private:
  void follow_parameters();

  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  std::shared_ptr<train::OptimizerReduction> reduction_;
};

}  // namespace convoy
