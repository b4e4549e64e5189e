#pragma once

#include <convoy/job.h>
#include <convoy/strategy.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <optional>

namespace convoy {

/// While this lives, torch's autocast is as given for one kind of device, in this thread.
class [[nodiscard]] Autocast {
 public:
  /// It changes nothing.
  Autocast() = default;
  Autocast(at::DeviceType device, at::ScalarType type, bool is_enabled = true);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  std::optional<at::DeviceType> device_;
  at::ScalarType type_before_ = at::kFloat;
  bool was_enabled_ = false;
};

/// A reference to a module, or to the one in a ModuleHolder, a shared_ptr or a DataParallel.
struct AnyModel {
  AnyModel() = default;
  // NOLINTBEGIN(*-explicit-*)
  AnyModel(torch::nn::Module& model) : module(&model) {}
  template <typename Holder>
    requires std::convertible_to<decltype(std::declval<Holder&>().operator->()), torch::nn::Module*>
  AnyModel(Holder& holder) : module(holder.operator->()) {}
  // NOLINTEND(*-explicit-*)

  torch::nn::Module* module = nullptr;
};

/// Steps any optimizer with gradients that are equal on all ranks, by a strategy. Its copies are
/// the same optimizer.
///
/// Parameters under a DataParallel have been averaged during backward. All others are averaged
/// here, and get rank 0's values at construction, which all ranks therefore do together.
class DistributedOptimizer {
 public:
  /// `model` is needed by `recompute`, `sync_batch_norm`, and settings that name parameters.
  explicit DistributedOptimizer(std::shared_ptr<torch::optim::Optimizer> optimizer,
                                const Strategy& strategy = {}, AnyModel model = {});

  template <std::derived_from<torch::optim::Optimizer> Inner>
  explicit DistributedOptimizer(Inner optimizer, const Strategy& strategy = {}, AnyModel model = {})
      : DistributedOptimizer(std::make_shared<Inner>(std::move(optimizer)), strategy, model) {}

  /// Strategies do not stack: this throws, and names the switches of both.
  DistributedOptimizer(const DistributedOptimizer& optimizer, const Strategy& strategy,
                       AnyModel model = {});

  /// A whole step: backward, reduction, clipping, update, and clearing the gradients. Returns what
  /// `step` does.
  bool minimize(const at::Tensor& loss, std::optional<double> clip_norm = std::nullopt);

  /// Keep the result alive during the forward pass. Without `amp` it changes no type.
  Autocast autocast() const;
  void backward(const at::Tensor& loss);
  /// Makes the gradients equal on all ranks, and returns whether `step` will update.
  /// `clip_gradients` and `step` call it first, and a second call does no harm.
  bool reduce_gradients();
  /// Limits the joint 2-norm of the reduced gradients. Returns the norm before clipping, or NaN if
  /// this batch brings no update.
  at::Tensor clip_gradients(double max_norm);
  /// False if there was no update: `gradient_merge` waits for more, or `amp` met an overflow.
  bool step();
  void zero_grad(bool set_to_none = true);

  /// For the end of training, on all ranks: applies the remainder of `gradient_merge`, and averages
  /// the weights of `localsgd`. The end of `job.epochs` does it for tracked optimizers.
  void flush();

  [[nodiscard]] const Strategy& strategy() const;
  [[nodiscard]] double loss_scale() const;

  /// The wrapped optimizer, for schedulers. Its own `step` and `torch::save` would miss the
  /// strategy.
  [[nodiscard]] torch::optim::Optimizer& optimizer() const;

  /// Not for users.
  [[nodiscard]] train::UpdatePipeline& pipeline() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace convoy
