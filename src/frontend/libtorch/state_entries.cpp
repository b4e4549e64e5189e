// LibTorch's modules, schedulers and tensors as state dicts, with the keys that Python's have.

#include <torch/nn/module.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include "base/error.h"
#include "frontend/libtorch/optimizer_state.h"
#include "frontend/libtorch/state_adapter.h"
#include "train/compat/scheduler.h"
#include "train/compat/tensors.h"

namespace convoy {
namespace {

using c10::IValue;
using train::make_dict;
namespace optim = torch::optim;

c10::impl::GenericDict tensors_of(const torch::nn::Module& module) {
  c10::impl::GenericDict dict = make_dict();
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) dict.insert(item.key(), item.value());
  }
  return dict;
}

void check_module(const torch::nn::Module& module, const IValue& value, const std::string& name) {
  const c10::impl::GenericDict own = tensors_of(module);
  const c10::impl::GenericDict stored = value.toGenericDict();
  for (const auto& item : own) {
    const std::string path = concat(name, '.', item.key().toStringRef());
    if (!stored.contains(item.key()))
      fail(ErrorKind::kMismatch, "the checkpoint has no '", path, '\'');
    train::check_tensor(item.value().toTensor(), stored.at(item.key()), path);
  }
  for (const auto& item : stored) {
    if (!own.contains(item.key()))
      fail(ErrorKind::kMismatch, "the checkpoint has '", name, '.', item.key().toStringRef(),
           "', but the model does not");
  }
}

void add_once(std::vector<at::Tensor>& all, std::set<const void*>& seen,
              const std::vector<at::Tensor>& more) {
  for (const at::Tensor& tensor : more) {
    if (seen.insert(train::identity_of(tensor)).second) all.push_back(tensor);
  }
}

}  // namespace

Stateful::Stateful(torch::nn::Module& module)
    : entry_{.get = [&module] { return tensors_of(module); },
             .set =
                 [&module](const IValue& value) {
                   for (const auto& item : tensors_of(module))
                     item.value().toTensor().copy_(value.toGenericDict().at(item.key()).toTensor());
                 },
             .check = [&module](const IValue& value,
                                const std::string& name) { check_module(module, value, name); },
             .module = &module,
             .keeps_tensors = false} {}

Stateful::Stateful(optim::LRScheduler& scheduler)
    : entry_{.get =
                 [&scheduler] {
                   c10::impl::GenericDict dict = make_dict();
                   dict.insert("last_epoch",
                               std::int64_t{train::SchedulerAccess::count_of(scheduler)});
                   return dict;
                 },
             .set =
                 [&scheduler](const IValue& value) {
                   train::SchedulerAccess::count_of(scheduler) =
                       value.toGenericDict().at("last_epoch").toInt();
                 },
             .is_scheduler = true} {}

Stateful::Stateful(const at::Tensor& tensor)
    : entry_{
          .get = [tensor] { return tensor; },
          .set = [tensor](const IValue& value) { tensor.copy_(value.toTensor()); },
          .check = [tensor](const IValue& value,
                            const std::string& name) { train::check_tensor(tensor, value, name); },
          .keeps_tensors = false} {}

std::vector<at::Tensor> train::parameters_in(const State& state) {
  std::vector<at::Tensor> all;
  std::set<const void*> seen;
  for (const auto& [name, value] : state) {
    if (value.entry().module != nullptr) add_once(all, seen, value.entry().module->parameters());
    if (value.entry().optimizer != nullptr)
      add_once(all, seen, parameters_of(*value.entry().optimizer));
  }
  return all;
}

std::vector<at::Tensor> train::buffers_in(const State& state) {
  std::vector<at::Tensor> all;
  std::set<const void*> seen;
  for (const auto& [name, value] : state) {
    if (value.entry().module != nullptr) add_once(all, seen, value.entry().module->buffers());
  }
  return all;
}

}  // namespace convoy
