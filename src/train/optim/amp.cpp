// Loss scaling. The optimizer's `autocast`, not this stage, chooses the forward pass's types.

#include "base/system.h"
#include "base/text.h"
#include "train/comm/streams.h"
#include "train/compat/tensors.h"
#include "train/optim/tensors.h"

namespace convoy::train {
namespace {

class LossScaling : public UpdateStage {
 public:
  using UpdateStage::UpdateStage;

  [[nodiscard]] bool needs_loss() const override { return is_dynamic_ || scale_ != 1; }
  [[nodiscard]] double loss_scale() const override { return scale_; }

  void begin_inspection(const TensorList& parameters) override {
    overflows_.clear();
    if (configs_.use_loss_scaling) unscale(parameters);
  }

  bool finish_inspection() override {
    if (!configs_.use_loss_scaling) return true;
    bool has_overflown = false;
    for (const auto& [found, arrived] : std::exchange(overflows_, {})) {
      if (arrived) arrived->synchronize();
      has_overflown |= found.item<float>() != 0;
    }
    // A reduction spreads an infinity to every rank. Without a reduction the ranks must share the
    // flag.
    if (gradients_under(context_.strategy) == Gradients::kLocal && context_.exchange.size() > 1)
      has_overflown = context_.exchange.maximum({has_overflown ? 1 : 0})[0] != 0;
    skipped_ = has_overflown ? skipped_ + 1 : 0;
    if (skipped_ > 0 && skipped_ % kSkipsWorthTelling == 0) {
      notify(concat("warning: amp has skipped ", skipped_,
                    " updates in a row, since the gradients are not finite"));
    }
    if (is_dynamic_) adapt(has_overflown);
    return !has_overflown;
  }

  StageState state() override {
    return {{{"loss_scale", scale_}, {"good_steps", good_}, {"bad_steps", bad_}}};
  }

  void load(const StageState& state) override {
    if (!is_dynamic_) return;
    scale_ = static_cast<float>(number_in(state, "loss_scale", configs_.init_loss_scaling));
    good_ = static_cast<std::int64_t>(number_in(state, "good_steps"));
    bad_ = static_cast<std::int64_t>(number_in(state, "bad_steps"));
  }

 private:
  static constexpr std::int64_t kSkipsWorthTelling = 100;

  /// Whether a gradient of one type and device is not finite, on its way to the host.
  struct Overflow {
    at::Tensor found;
    std::optional<c10::Event> arrived;
  };

  void unscale(const TensorList& parameters) {
    std::map<std::pair<std::string, at::ScalarType>, TensorList> kinds;
    for (const at::Tensor& parameter : parameters) {
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;
      at::Tensor values = gradient.is_sparse() ? raw_values_of(gradient) : gradient;
      if (values.is_complex()) values = at::view_as_real(values);
      kinds[{values.device().str(), values.scalar_type()}].push_back(values);
    }
    for (const auto& [kind, gradients] : kinds) {
      at::Tensor found = at::zeros({1}, gradients[0].options().dtype(at::kFloat));
      unscale_and_check(gradients, found, at::full_like(found, 1.0 / scale_));
      overflows_.push_back({start_copy_to_host(found)});
      if (!found.is_cpu()) overflows_.back().arrived = record_event(found.device());
    }
  }

  void adapt(bool has_overflown) {
    good_ = has_overflown ? 0 : good_ + 1;
    bad_ = has_overflown ? bad_ + 1 : 0;
    if (bad_ >= configs_.decr_every_n_nan_or_inf) {
      const double lowest = std::min(1.0, configs_.init_loss_scaling);
      scale_ = static_cast<float>(std::max(scale_ * configs_.decr_ratio, lowest));
      bad_ = 0;
    } else if (good_ >= configs_.incr_every_n_steps) {
      const double larger = scale_ * configs_.incr_ratio;
      if (larger <= std::numeric_limits<float>::max()) scale_ = static_cast<float>(larger);
      good_ = 0;
    }
  }

  const AmpConfigs& configs_ = context_.strategy.amp_configs;
  bool is_dynamic_ = configs_.use_loss_scaling && configs_.use_dynamic_loss_scaling;
  float scale_ = configs_.use_loss_scaling ? static_cast<float>(configs_.init_loss_scaling) : 1;
  std::vector<Overflow> overflows_;
  std::int64_t good_ = 0;
  std::int64_t bad_ = 0;
  std::int64_t skipped_ = 0;
};

const bool kHasAmp = register_stage<LossScaling>("amp");

}  // namespace
}  // namespace convoy::train
