// DataParallel and DistributedOptimizer over LibTorch's modules and optimizers.

#include <convoy/data_parallel.h>
#include <convoy/optimizer.h>
#include <torch/nn/modules/embedding.h>

#include <map>

#include "base/error.h"
#include "train/parallel/optimizer_reduction.h"
#include "train/parallel/reducer.h"

namespace convoy {
namespace {

bool makes_sparse_gradients(const torch::nn::Module& module) {
  if (const auto* table = module.as<torch::nn::Embedding>()) return table->options.sparse();
  if (const auto* bag = module.as<torch::nn::EmbeddingBag>()) return bag->options.sparse();
  return false;
}

/// Lists a tied tensor once. Its gradient is sparse only if all its owners make it so.
class TensorList {
 public:
  void add(const std::string& name, const at::Tensor& tensor, bool sparse) {
    if (!tensor.defined()) return;
    const auto [entry, added] = index_.emplace(tensor.unsafeGetTensorImpl(), items_.size());
    if (added) items_.push_back({name, tensor, sparse});
    items_[entry->second].sparse_gradient &= sparse;
  }
  std::vector<train::NamedTensor> take() { return std::move(items_); }

 private:
  std::map<const void*, std::size_t> index_;
  std::vector<train::NamedTensor> items_;
};

void collect(const torch::nn::Module& module, const std::string& prefix, TensorList& parameters,
             TensorList& buffers) {
  for (const auto& item : module.named_parameters(false)) {
    parameters.add(prefix + item.key(), item.value(), makes_sparse_gradients(module));
  }
  for (const auto& item : module.named_buffers(false)) {
    buffers.add(prefix + item.key(), item.value(), false);
  }
  for (const auto& child : module.named_children()) {
    collect(*child.value(), prefix + child.key() + '.', parameters, buffers);
  }
}

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

}  // namespace

std::shared_ptr<train::Reducer> detail::make_reducer(torch::nn::Module& module,
                                                     const DataParallelOptions& options,
                                                     train::GroupPtr group) {
  TensorList parameters;
  TensorList buffers;
  collect(module, "", parameters, buffers);
  return std::make_shared<train::Reducer>(train::Replica{parameters.take(), buffers.take()},
                                          group ? std::move(group) : init().process_group(),
                                          options, train::Reducer::Trigger::kBackward);
}

void detail::before_forward(train::Reducer& reducer) { reducer.before_forward(); }

NoSync::NoSync(std::shared_ptr<train::Reducer> reducer)
    : reducer_(std::move(reducer)), was_synchronized_(reducer_->set_synchronized(false)) {}

NoSync::~NoSync() {
  if (reducer_) reducer_->set_synchronized(was_synchronized_);
}

DistributedOptimizer::DistributedOptimizer(std::shared_ptr<torch::optim::Optimizer> optimizer,
                                           const Strategy& /*strategy*/)
    : optimizer_(std::move(optimizer)),
      reduction_(std::make_shared<train::OptimizerReduction>(init().process_group())) {
  if (!optimizer_) fail_invalid("DistributedOptimizer needs an optimizer to wrap");
  follow_parameters();
}

void DistributedOptimizer::follow_parameters() {
  std::vector<train::NamedTensor> named;
  for (const auto& parameter : parameters_of(*optimizer_)) {
    named.push_back({concat("optimizer[", named.size(), ']'), parameter});
  }
  reduction_->follow(named);
}

void DistributedOptimizer::minimize(const at::Tensor& loss, std::optional<double> clip_norm) {
  backward(loss);
  reduce_gradients();
  if (clip_norm) train::clip_gradients(parameters_of(*optimizer_), *clip_norm);
  optimizer_->step();
  zero_grad();
}

void DistributedOptimizer::backward(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    fail_invalid("the loss must be a tensor of one element that requires a gradient");
  }
  loss.backward();
}

void DistributedOptimizer::reduce_gradients() {
  follow_parameters();
  reduction_->reduce();
}

at::Tensor DistributedOptimizer::clip_gradients(double max_norm) {
  reduce_gradients();
  return train::clip_gradients(parameters_of(*optimizer_), max_norm);
}

void DistributedOptimizer::step() {
  reduce_gradients();
  optimizer_->step();
}

void DistributedOptimizer::zero_grad(bool set_to_none) { optimizer_->zero_grad(set_to_none); }

}  // namespace convoy
