// One reduction and update for every k batches. This stage keeps the sums itself, so clearing the
// gradients after each batch loses nothing, and a checkpoint can follow any batch.

#include <unistd.h>

#include "base/system.h"
#include "base/text.h"
#include "train/compat/gradient_type.h"
#include "train/compat/tensors.h"
#include "train/optim/tensors.h"

namespace convoy::train {
namespace {

class GradientMerge : public UpdateStage {
 public:
  using UpdateStage::UpdateStage;

  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
  ~GradientMerge() override {
    if (batches_ == 0 || context_.exchange.rank() != 0 || ::getpid() != owner_) return;
    notify(concat("warning: gradient_merge is left with the gradients of ", batches_,
                  batches_ == 1 ? " batch" : " batches",
                  ". If training is over, call the optimizer's flush() at its end"));
  }

  void follow_parameters() override { sums_.resize(context_.parameters.size()); }

  bool collect() override {
    if (++batches_ >= configs_.k_steps) return flush();
    for (std::size_t index = 0; index < sums_.size(); ++index) {
      const at::Tensor& parameter = context_.parameters[index];
      if (!parameter.grad().defined()) continue;
      // A gradient may lie in a bucket, which the next backward pass writes to.
      sums_[index] =
          sums_[index].defined() ? added(sums_[index], parameter.grad()) : parameter.grad().clone();
      parameter.mutable_grad().reset();
    }
    return false;
  }

  bool flush() override {
    if (batches_ == 0) return false;
    for (std::size_t index = 0; index < sums_.size(); ++index) {
      at::Tensor& gradient = context_.parameters[index].mutable_grad();
      const at::Tensor sum = std::exchange(sums_[index], {});
      if (sum.defined()) gradient = gradient.defined() ? added(gradient, sum) : sum;
      if (gradient.defined() && configs_.avg && batches_ > 1) gradient.div_(batches_);
    }
    batches_ = 0;
    return true;
  }

  StageState state() override {
    if (batches_ == 0) return {};
    StageState state{{{kUnapplied, batches_}}};
    for (std::size_t index = 0; index < sums_.size(); ++index) {
      const at::Tensor& sum = sums_[index];
      if (!sum.defined()) continue;
      if (sum.is_sparse()) state.own[concat("indices.", index)] = raw_indices_of(sum);
      state.own[concat("sum.", index)] = sum.is_sparse() ? raw_values_of(sum) : sum;
    }
    return state;
  }

  void load(const StageState& state) override {
    batches_ = static_cast<std::int64_t>(number_in(state, kUnapplied));
    for (std::size_t index = 0; index < sums_.size(); ++index) {
      const at::Tensor& parameter = context_.parameters[index];
      const std::string name = concat("sum.", index);
      const auto indices = state.own.find(concat("indices.", index));
      sums_[index] =
          indices == state.own.end()
              ? own_copy(state, name, parameter, gradient_type(parameter))
              : at::sparse_coo_tensor(indices->second, state.own.at(name), parameter.sizes())
                    .to(parameter.device(), gradient_type(parameter), false, true);
    }
  }

  void rescale(double factor) override {
    for (const at::Tensor& sum : sums_) {
      if (sum.defined()) sum.mul_(factor);
    }
  }

 private:
  static at::Tensor added(const at::Tensor& target, const at::Tensor& more) {
    return target.is_sparse() && !more.is_sparse() ? more + target : target.add_(more);
  }

  const GradientMergeConfigs& configs_ = context_.strategy.gradient_merge_configs;
  TensorList sums_;
  std::int64_t batches_ = 0;
  pid_t owner_ = ::getpid();
};

const bool kHasGradientMerge = register_stage<GradientMerge>("gradient_merge");

}  // namespace
}  // namespace convoy::train
