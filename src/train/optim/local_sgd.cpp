// Each rank trains alone, and now and then all take the mean of their weights.

#include <unistd.h>

#include <cmath>
#include <set>

#include "base/system.h"
#include "base/text.h"
#include "train/optim/tensors.h"
#include "train/state/save_overrides.h"

namespace convoy::train {
namespace {

class LocalSgd : public UpdateStage {
 public:
  explicit LocalSgd(UpdateContext& context)
      : LocalSgd(context, context.strategy.localsgd_configs.k_steps,
                 context.strategy.localsgd_configs.begin_step) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
  ~LocalSgd() override {
    if (apart_ == 0 || !tells_ || ::getpid() != owner_) return;
    notify(
        "warning: local SGD has left the ranks with different weights. If training is over, call "
        "the optimizer's flush() at its end");
  }

  void follow_parameters() override { overrides_.seal(); }
  [[nodiscard]] bool are_ranks_apart() const override { return apart_ > 0; }

  void update(const std::function<void()>& next) override {
    const bool is_due = steps_ < begin_step_ || apart_ + 1 >= period_;
    if (!is_due) keep_common_weights();
    next();
    ++steps_;
    ++apart_;
    if (is_due) average();
    overrides_.seal();  // Weights that the script loads from now on are saved as they are.
    after_step(is_due && steps_ > begin_step_);
  }

  void finish() override {
    if (apart_ > 0) average();
  }

  StageState state() override {
    StageState state{{{"steps", steps_}}};
    if (apart_ > 0) state.numbers[kUnapplied] = static_cast<double>(apart_);
    for (const std::size_t index : drifting_) {
      if (!context_.parameters[index].requires_grad()) state.numbers[concat("frozen.", index)] = 1;
    }
    for_each_own(
        [&](const std::string& name, const at::Tensor& tensor) { state.own[name] = tensor; });
    return state;
  }

  void load(const StageState& state) override {
    steps_ = static_cast<std::int64_t>(number_in(state, "steps"));
    apart_ = static_cast<std::int64_t>(number_in(state, kUnapplied));
    overrides_.clear();
    drifting_.clear();
    for (std::size_t index = 0; index < context_.parameters.size(); ++index) {
      if (state.numbers.contains(concat("frozen.", index))) let_drift(index);
    }
    if (apart_ > 0) keep_common_weights();
    for_each_own([&](const std::string& name, const at::Tensor& tensor) {
      if (const at::Tensor own = own_copy(state, name, tensor); own.defined()) tensor.copy_(own);
    });
    overrides_.seal();
  }

 protected:
  LocalSgd(UpdateContext& context, std::int64_t period, std::int64_t begin_step)
      : UpdateStage(context), period_(period), begin_step_(begin_step) {}

  virtual void after_step(bool /*ends_a_period*/) {}

  std::int64_t steps_ = 0;
  std::int64_t period_;

 private:
  /// A parameter that was frozen since the last average has drifted too.
  [[nodiscard]] bool is_averaged(std::size_t index) const {
    return context_.parameters[index].requires_grad() || drifting_.contains(index);
  }

  /// Keeps a copy of the parameter, so that a checkpoint holds the weights of the last average.
  void let_drift(std::size_t index) {
    const at::Tensor& parameter = context_.parameters[index];
    if (drifting_.insert(index).second && context_.exchange.size() > 1)
      overrides_.add(parameter, {parameter.clone()});
  }

  /// Called before every local update, since the script may have unfrozen or added a parameter.
  void keep_common_weights() {
    for (std::size_t index = 0; index < context_.parameters.size(); ++index) {
      if (context_.parameters[index].requires_grad()) let_drift(index);
    }
  }

  void average() {
    TensorList tensors;
    for (std::size_t index = 0; index < context_.parameters.size(); ++index) {
      if (is_averaged(index)) tensors.push_back(context_.parameters[index]);
    }
    drifting_.clear();
    average_over_ranks(context_.exchange, tensors);
    overrides_.clear();
    apart_ = 0;
  }

  void for_each_own(const std::function<void(const std::string&, const at::Tensor&)>& action) {
    const auto states = context_.inner.state();
    for (std::size_t index = 0; index < context_.parameters.size(); ++index) {
      const at::Tensor& parameter = context_.parameters[index];
      if (apart_ > 0 && is_averaged(index)) action(concat("weights.", index), parameter.detach());
      for (const auto& [name, tensor] : states[index]) action(concat(name, '.', index), tensor);
    }
  }

  std::int64_t begin_step_;
  std::int64_t apart_ = 0;          ///< Updates since the last average.
  std::set<std::size_t> drifting_;  ///< The parameters that were trained since the last average.
  SaveOverrides overrides_;
  bool tells_ = context_.exchange.size() > 1 && context_.exchange.rank() == 0;
  pid_t owner_ = ::getpid();
};

/// The period follows the loss and the learning rate (Wang and Joshi's AdaComm).
class AdaptiveLocalSgd : public LocalSgd {
 public:
  explicit AdaptiveLocalSgd(UpdateContext& context)
      : LocalSgd(context, context.strategy.adaptive_localsgd_configs.init_k_steps,
                 context.strategy.adaptive_localsgd_configs.begin_step) {}

  [[nodiscard]] bool needs_loss() const override { return true; }
  void note_loss(const at::Tensor& loss) override {
    loss_ = loss.detach().reshape({1}).to(at::kFloat, false, true);
  }

  StageState state() override {
    StageState state = LocalSgd::state();
    state.numbers.insert(
        {{"k_steps", period_}, {"first_loss", first_loss_}, {"first_lr", first_rate_}});
    state.own["loss"] = loss_;
    return state;
  }

  void load(const StageState& state) override {
    LocalSgd::load(state);
    period_ = static_cast<std::int64_t>(number_in(state, "k_steps", first_period_));
    first_loss_ = number_in(state, "first_loss");
    first_rate_ = number_in(state, "first_lr");
    if (const at::Tensor own = own_copy(state, "loss", loss_); own.defined()) loss_ = own;
  }

 private:
  static constexpr double kLongestPeriod = 16;

  void after_step(bool ends_a_period) override {
    if (steps_ > 1 && !ends_a_period) return;
    const at::Tensor mean = loss_.to(context_.parameters[0].device(), at::kFloat, false, true);
    average_over_ranks(context_.exchange, {mean});
    const double rate = setting(context_.inner.groups()[0], "lr");
    if (steps_ == 1) {
      first_loss_ = mean.item<double>();
      first_rate_ = rate;
    }
    const double period =
        std::sqrt(first_period_ * (first_rate_ * mean.item<double>()) / (rate * first_loss_));
    if (ends_a_period && !std::isnan(period))
      period_ = static_cast<std::int64_t>(std::clamp(std::ceil(period), 1.0, kLongestPeriod));
  }

  double first_period_ = static_cast<double>(period_);
  double first_loss_ = 0;
  double first_rate_ = 0;
  at::Tensor loss_ = at::zeros({1}, at::kFloat);
};

const bool kHasLocalSgd =
    register_stage<LocalSgd>("localsgd") && register_stage<AdaptiveLocalSgd>("adaptive_localsgd");

}  // namespace
}  // namespace convoy::train
