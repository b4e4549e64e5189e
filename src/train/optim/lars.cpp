// Layer-wise adaptive rate scaling (You et al., 2017). SGD with momentum gets, for each tensor,
// (g + decay w) coeff |w| / (|g| + decay |w| + epsilon) as its gradient.

#include "train/optim/tensors.h"

namespace convoy::train {
namespace {

class Lars : public UpdateStage {
 public:
  using UpdateStage::UpdateStage;

  void update(const std::function<void()>& next) override {
    const LarsConfigs& configs = context_.strategy.lars_configs;
    Substitution substitution;
    for (std::size_t index = 0; index < context_.parameters.size(); ++index) {
      const at::Tensor& weights = context_.parameters[index];
      if (!weights.grad().defined() || lars_excludes(context_.strategy, context_.names[index]))
        continue;
      const at::Tensor& gradient = dense_gradient(context_, index, "lars");
      const at::Tensor size = norm_of(weights);
      const at::Tensor slope = norm_of(gradient);
      const at::Tensor rate = at::where(
          (size > 0).logical_and(slope > 0),
          configs.lars_coeff * size / (slope + configs.lars_weight_decay * size + configs.epsilon),
          1);
      substitution.put(weights, weights.variable_data(),
                       gradient.add(weights, configs.lars_weight_decay).mul_(rate));
    }
    next();
  }
};

const bool kHasLars = register_stage<Lars>("lars");

}  // namespace
}  // namespace convoy::train
