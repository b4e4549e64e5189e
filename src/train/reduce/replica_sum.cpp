#include "train/reduce/replica_sum.h"

#include <ATen/core/grad_mode.h>

#include "base/error.h"
#include "train/compat/gradient_type.h"
#include "train/reduce/network_sum.h"
#include "train/reduce/shared_memory_sum.h"

namespace convoy::train {
namespace {

std::vector<std::int64_t> strides_for(const at::Tensor& parameter) {
  if (parameter.is_non_overlapping_and_dense()) return parameter.strides().vec();
  const c10::DimVector packed = c10::contiguous_strides(parameter.sizes());
  return {packed.begin(), packed.end()};
}

bool belongs_in(const at::Tensor& parameter, const at::TensorOptions& lane) {
  return lane.dtype() == gradient_type(parameter) && lane.device() == parameter.device();
}

}  // namespace

std::unique_ptr<ReplicaSum> ReplicaSum::make(Communicator& ranks, std::int64_t shards,
                                             const Tensors& parameters) {
  if (ranks.on_one_machine() && std::ranges::all_of(parameters, &at::Tensor::is_cpu))
    return std::make_unique<SharedMemorySum>(ranks, shards, parameters);
  return std::make_unique<NetworkSum>(ranks, shards, parameters);
}

ReplicaSum::ReplicaSum(std::int64_t shards, const Tensors& parameters)
    : shards_(shards), stack_(shards) {
  for (const at::Tensor& parameter : parameters) {
    auto lane = std::ranges::find_if(
        lanes_, [&](const Lane& other) { return belongs_in(parameter, other.options); });
    if (lane == lanes_.end())
      lane = lanes_.insert(lane, {gradient_options(parameter).requires_grad(false)});
    entries_.push_back({parameter, parameter.sizes().vec(), strides_for(parameter),
                        static_cast<std::size_t>(lane - lanes_.begin()), lane->count});
    lane->count += room_for(parameter);
    indices_.emplace(identity_of(parameter), entries_.size() - 1);
  }
}

bool ReplicaSum::fits(const Tensors& parameters) const {
  return std::ranges::equal(
      parameters, entries_, [this](const auto& parameter, const Entry& entry) {
        return parameter.is_same(entry.parameter) && parameter.sizes().equals(entry.sizes) &&
               belongs_in(parameter, lanes_[entry.lane].options);
      });
}

std::optional<std::size_t> ReplicaSum::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(identity_of(parameter));
  return found != indices_.end() ? std::optional(found->second) : std::nullopt;
}

void ReplicaSum::begin_step(const Dealing& /*dealing*/) {
  stack_ = SpanStack(shards_);
  clear_used(entries_.size());
}

void ReplicaSum::add_slot(const std::function<at::Tensor(std::size_t)>& make_slot) {
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane)
    lanes_[lane].slots.push_back(make_slot(lane));
  for (Entry& entry : entries_)
    entry.views.push_back(entry.view_in(lanes_[entry.lane].slots.back()));
}

GradientSum::Tensors ReplicaSum::take_gradients() {
  Tensors gradients;
  for (const Entry& entry : entries_) {
    check_gradient_type(entry.parameter);
    const at::Tensor& gradient =
        gradients.emplace_back(std::exchange(entry.parameter.mutable_grad(), {}));
    if (gradient.defined() && gradient.is_sparse()) {
      fail_invalid(
          "job.steps needs dense gradients, so that their sum has one order. Give embeddings "
          "sparse=False");
    }
    if (gradient.defined()) mark_used(gradients.size() - 1);
  }
  return gradients;
}

void ReplicaSum::push(std::int64_t shard, const Tensors& gradients) {
  const at::NoGradGuard no_grad;
  const std::size_t top = stack_.spans().size();
  const int additions = stack_.push({shard, shard + 1});
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const at::Tensor& gradient = gradients[i];
    const Tensors& views = entries_[i].views;
    if (additions > 0) {
      // Adding zero matters: it turns -0 into 0, as would happen on another worker.
      gradient.defined() ? views[top - 1].add_(gradient) : views[top - 1].add_(0);
    } else if (!gradient.defined()) {
      views[top].zero_();
    } else if (gradient.const_data_ptr() != views[top].const_data_ptr()) {
      views[top].copy_(gradient);
    }
  }
  for (int done = 1; done < additions; ++done) {
    for (const Lane& lane : lanes_) lane.slots[top - done - 1].add_(lane.slots[top - done]);
  }
}

}  // namespace convoy::train
