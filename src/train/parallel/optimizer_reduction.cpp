#include "train/parallel/optimizer_reduction.h"

#include <algorithm>

#include "base/error.h"
#include "train/parallel/reducer.h"

namespace convoy::train {

OptimizerReduction::OptimizerReduction(GroupPtr group) : group_(std::move(group)) {}
OptimizerReduction::~OptimizerReduction() = default;

void OptimizerReduction::follow(const std::vector<NamedTensor>& parameters) {
  if (Reducer::are_retired()) return;
  all_ = parameters;
  std::vector<NamedTensor> loose;
  std::ranges::copy_if(parameters, std::back_inserter(loose), [](const NamedTensor& p) {
    return Reducer::hooked_on(p.tensor) == nullptr;
  });
  const auto same = [](auto& a, auto& b) { return a.tensor.is_same(b.tensor); };
  if (std::ranges::equal(loose, loose_, same)) return;
  reducer_.reset();
  loose_.clear();
  if (loose.empty()) return;
  reducer_ = std::make_unique<Reducer>(Replica{.parameters = loose}, group_,
                                       DataParallelOptions{.find_unused_parameters = true},
                                       Reducer::Trigger::kCall);
  loose_ = std::move(loose);
}

void OptimizerReduction::reduce() {
  // A step may follow passes under no_sync, as with the last micro-batches of an epoch.
  Reducer* last = nullptr;
  for (const NamedTensor& parameter : all_) {
    Reducer* owner = Reducer::hooked_on(parameter.tensor);
    if (owner != nullptr && owner != std::exchange(last, owner)) owner->reduce_accumulated();
  }
  if (reducer_) reducer_->reduce();
}

at::Tensor clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm) {
  if (!(max_norm > 0)) fail_invalid("clip_norm must be above 0");
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> norms;
  for (const auto& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined()) continue;
    const at::Tensor values = gradient.is_sparse() ? gradient.coalesce()._values() : gradient;
    const at::Tensor norm = at::linalg_vector_norm(
        values, 2, std::nullopt, false, at::promote_types(values.scalar_type(), at::kFloat));
    gradients.push_back(gradient);
    norms.push_back(norm.to(gradients[0].device()));
  }
  if (norms.empty()) return at::zeros({});
  at::Tensor total = at::linalg_vector_norm(at::stack(norms));
  const at::Tensor scale = at::clamp_max(max_norm / (total + 1e-6), 1.0);
  for (const auto& gradient : gradients) gradient.mul_(scale.to(gradient.device()));
  return total;
}

}  // namespace convoy::train
