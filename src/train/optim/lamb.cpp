// LAMB (You et al., 2020): with r = Adam's direction + decay w, each tensor moves by
// lr r |w| / |r|.
//
// The wrapped Adam runs on zeroed tensors instead of the weights, so the result is -lr times Adam's
// direction. This way Adam still owns the moments, for checkpoints and for sharding.

#include "train/optim/tensors.h"

namespace convoy::train {
namespace {

class Lamb : public UpdateStage {
 public:
  using UpdateStage::UpdateStage;

  void update(const std::function<void()>& next) override {
    const TensorList& parameters = context_.parameters;
    TensorList moves(parameters.size());
    Substitution substitution;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const at::Tensor gradient = dense_gradient(context_, index, "lamb");
      if (!gradient.defined()) continue;
      moves[index] = at::zeros_like(parameters[index]);
      substitution.put(parameters[index], moves[index], gradient);
    }
    next();
    substitution.end();

    const std::vector<GroupSettings> groups = context_.inner.groups();
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const at::Tensor& move = moves[index];
      if (!move.defined()) continue;
      const double rate = setting(groups[context_.group_of[index]], "lr");
      if (!lamb_excludes(context_.strategy, context_.names[index]))
        move.sub_(parameters[index], rate * context_.strategy.lamb_configs.lamb_weight_decay);
      const at::Tensor size = norm_of(parameters[index]);
      const at::Tensor length = norm_of(move);
      parameters[index].addcmul_(
          move, at::where((size > 0).logical_and(length > 0), rate * size / length, 1));
    }
  }
};

const bool kHasLamb = register_stage<Lamb>("lamb");

}  // namespace
}  // namespace convoy::train
