// DataParallel over LibTorch's modules.

#include <convoy/data_parallel.h>
#include <torch/nn/modules/embedding.h>

#include <map>

#include "base/error.h"
#include "train/compat/tensors.h"
#include "train/reduce/reducer.h"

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
    const auto [entry, added] = index_.emplace(train::identity_of(tensor), items_.size());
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

}  // namespace

train::Replica train::replica_of(const torch::nn::Module& module) {
  TensorList parameters;
  TensorList buffers;
  collect(module, "", parameters, buffers);
  return {parameters.take(), buffers.take()};
}

std::shared_ptr<train::Reducer> detail::make_reducer(torch::nn::Module& module,
                                                     const DataParallelOptions& options,
                                                     train::GroupPtr group) {
  return std::make_shared<train::Reducer>(train::replica_of(module),
                                          group ? std::move(group) : init().process_group(),
                                          options, train::Reducer::Trigger::kBackward);
}

void detail::before_forward(train::Reducer& reducer, bool is_training) {
  reducer.before_forward(is_training);
}

NoSync::NoSync(std::shared_ptr<train::Reducer> reducer)
    : reducer_(std::move(reducer)), was_synchronized_(reducer_->set_synchronized(false)) {}

NoSync::~NoSync() {
  if (reducer_) reducer_->set_synchronized(was_synchronized_);
}

}  // namespace convoy
