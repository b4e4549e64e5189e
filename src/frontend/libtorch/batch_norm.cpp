// LibTorch's modules have no hooks, so `sync_batch_norm` intercepts the operator itself, and
// recognises its modules by their tensors.

#include <ATen/ops/batch_norm_native.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include "base/error.h"
#include "base/system.h"
#include "frontend/libtorch/model_switches.h"
#include "train/compat/tensors.h"
#include "train/optim/sync_batch_norm.h"

namespace convoy::train {
namespace {

at::Tensor batch_norm_operator(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                               const std::optional<at::Tensor>& bias,
                               const std::optional<at::Tensor>& mean,
                               const std::optional<at::Tensor>& variance, bool training,
                               double momentum, double epsilon, bool cudnn) {
  const auto norm = Annotations<SharedStatistics::Norm>::find(
      identity_of(given(mean).defined() ? *mean : given(weight)));
  if (!norm || !norm->module->is_training() || !training)
    return at::native::batch_norm(input, weight, bias, mean, variance, training, momentum, epsilon,
                                  cudnn);
  return sync_batch_norm(norm->group, {input, given(weight), given(bias), given(mean),
                                       given(variance), momentum, epsilon});
}

/// LibTorch's modules have no hooks, so this replaces the operator, once and for good.
void replace_batch_norm_operator() {
  [[maybe_unused]] static const auto* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    // Register each dispatch key, since torch's composite kernel would override the alias Autograd.
    using Key = c10::DispatchKey;
    for (const Key key :
         {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradXPU, Key::AutogradPrivateUse1})
      made->impl("batch_norm", torch::dispatch(key, &batch_norm_operator));
    return made;
  }();
}

template <typename... Norms>
std::optional<at::Tensor> tensor_that_marks(const torch::nn::Module& module) {
  std::optional<at::Tensor> mark;
  const auto look = [&](const auto* norm) {
    if (norm != nullptr) mark = norm->running_mean.defined() ? norm->running_mean : norm->weight;
  };
  (look(module.as<Norms>()), ...);
  return mark;
}

}  // namespace

SharedStatistics::SharedStatistics(torch::nn::Module& model, const GroupPtr& group) {
  namespace nn = torch::nn;
  std::vector<Norm> found;
  for (const auto& item : model.named_modules("", false)) {
    const auto mark =
        tensor_that_marks<nn::BatchNorm1d, nn::BatchNorm2d, nn::BatchNorm3d>(*item.value());
    if (mark && !mark->defined()) {
      fail_invalid("sync_batch_norm needs affine or track_running_stats in C++, but '", item.key(),
                   "' has neither");
    }
    if (mark) found.push_back({*mark, group, item.value()});
  }
  if (found.empty() && group->getRank() == 0)
    notify("warning: sync_batch_norm is on, but the model has no batch norm");
  if (group->getSize() == 1) return;
  replace_batch_norm_operator();
  for (const Norm& norm : found) annotations_.add(identity_of(norm.tensor), norm);
}

}  // namespace convoy::train
