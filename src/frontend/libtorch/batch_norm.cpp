// LibTorch's modules have no hooks, so `sync_batch_norm` stands in front of the operator itself,
// and knows its modules by their tensors.

#include <ATen/ops/batch_norm_native.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include "base/error.h"
#include "base/system.h"
#include "frontend/libtorch/model_switches.h"
#include "train/optim/sync_batch_norm.h"

namespace convoy::train {
namespace {

struct SyncedNorms {
  struct Entry {
    const SharedStatistics* owner;
    at::Tensor tensor;  ///< The module's running mean, or else its weight.
    GroupPtr group;
    std::shared_ptr<torch::nn::Module> module;
  };

  static SyncedNorms& instance() {
    static auto* const norms = new SyncedNorms();  // The operator may outlive static objects.
    return *norms;
  }

  static at::Tensor batch_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                               const std::optional<at::Tensor>& bias,
                               const std::optional<at::Tensor>& mean,
                               const std::optional<at::Tensor>& variance, bool training,
                               double momentum, double epsilon, bool cudnn) {
    const GroupPtr group = instance().group_of(given(mean).defined() ? *mean : given(weight));
    if (!group || !training) {
      return at::native::batch_norm(input, weight, bias, mean, variance, training, momentum,
                                    epsilon, cudnn);
    }
    return sync_batch_norm(group, {input, given(weight), given(bias), given(mean), given(variance),
                                   momentum, epsilon});
  }

  /// By each key: torch's composite kernel would go before one for the alias Autograd.
  SyncedNorms() {
    using Key = c10::DispatchKey;
    for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradXPU})
      library.impl("batch_norm", torch::dispatch(key, &batch_norm));
  }

  GroupPtr group_of(const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex);
    const auto found = entries.find(tensor.unsafeGetTensorImpl());
    return found == entries.end() || !found->second.module->is_training() ? GroupPtr()
                                                                          : found->second.group;
  }

  torch::Library library{torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__};
  std::mutex mutex;
  std::map<const void*, Entry> entries;
};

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
  std::vector<SyncedNorms::Entry> found;
  for (const auto& item : model.named_modules("", false)) {
    const auto mark =
        tensor_that_marks<nn::BatchNorm1d, nn::BatchNorm2d, nn::BatchNorm3d>(*item.value());
    if (mark && !mark->defined()) {
      fail_invalid("sync_batch_norm needs affine or track_running_stats in C++, but '", item.key(),
                   "' has neither");
    }
    if (mark) found.push_back({this, *mark, group, item.value()});
  }
  if (found.empty() && group->getRank() == 0)
    notify("warning: sync_batch_norm is on, but the model has no batch norm");
  if (group->getSize() == 1) return;
  SyncedNorms& norms = SyncedNorms::instance();
  const std::scoped_lock lock(norms.mutex);
  for (const auto& entry : found) norms.entries[entry.tensor.unsafeGetTensorImpl()] = entry;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
SharedStatistics::~SharedStatistics() {
  SyncedNorms& norms = SyncedNorms::instance();
  const std::scoped_lock lock(norms.mutex);
  std::erase_if(norms.entries, [this](const auto& entry) { return entry.second.owner == this; });
}

}  // namespace convoy::train
