#include "train/reduce/gradient_sum.h"

#include <ATen/core/grad_mode.h>

#include <map>

#include "base/error.h"
#include "train/compat/gradient_type.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

constexpr std::int64_t kAlignElements = 32;

std::vector<std::int64_t> strides_for(const at::Tensor& parameter) {
  if (parameter.is_non_overlapping_and_dense()) return parameter.strides().vec();
  const c10::DimVector packed = c10::contiguous_strides(parameter.sizes());
  return {packed.begin(), packed.end()};
}

bool lies_in(const at::Tensor& tensor, const at::Tensor& flat) {
  const auto* start = static_cast<const std::byte*>(flat.const_data_ptr());
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  return std::greater_equal()(data, start) && std::less()(data, start + flat.nbytes());
}

}  // namespace

GradientSum::GradientSum(Communicator& ranks, std::int64_t shards,
                         std::vector<at::Tensor> parameters)
    : shards_(shards),
      moves_(plan_sum(ranks.size(), shards)),
      entries_(parameters.size()),
      stack_(shards) {
  std::size_t depth = 1;
  for (int rank = 0; rank < ranks.size(); ++rank)
    depth = std::max(depth, SpanStack::of_worker(rank, ranks.size(), shards).deepest());
  std::map<std::pair<at::ScalarType, std::string>, std::vector<std::size_t>> by_kind;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    by_kind[{gradient_type(parameters[i]), parameters[i].device().str()}].push_back(i);
    members_.insert(identity_of(parameters[i]));
    entries_[i].parameter = std::move(parameters[i]);
  }
  for (const auto& [kind, members] : by_kind) {
    std::vector<std::int64_t> offsets{0};
    for (const std::size_t i : members) {
      offsets.push_back((offsets.back() + entries_[i].parameter.numel()) / kAlignElements *
                            kAlignElements +
                        kAlignElements);
    }
    const at::TensorOptions options =
        gradient_options(entries_[members[0]].parameter).requires_grad(false);
    buffers_.push_back(SumBuffers::make(ranks, offsets.back(), options, static_cast<int>(depth)));
    // Iterate in reverse, the order in which backward reaches the parameters and uses the
    // reservations.
    for (std::size_t k = members.size(); k-- > 0;) {
      Entry& entry = entries_[members[k]];
      for (const at::Tensor& slot : buffers_.back()->slots) {
        entry.views.push_back(
            slot.as_strided(entry.parameter.sizes(), strides_for(entry.parameter), offsets[k]));
      }
      if (entry.parameter.is_cpu() &&
          entry.views[0].nbytes() >= BucketReservation::kSmallestBytes) {
        entry.reservation = std::make_unique<BucketReservation>(entry.parameter, entry.views[0]);
      }
    }
  }
  begin_step();
}

bool GradientSum::fits(const std::vector<at::Tensor>& parameters) const {
  return std::ranges::equal(
      parameters, entries_, [](const at::Tensor& parameter, const Entry& entry) {
        const at::Tensor& view = entry.views[0];
        return parameter.is_same(entry.parameter) &&
               gradient_type(parameter) == view.scalar_type() &&
               parameter.device() == view.device() && parameter.sizes() == view.sizes();
      });
}

void GradientSum::begin_step() {
  stack_ = SpanStack(shards_);
  used_.assign((entries_.size() + 7) / 8, '\0');
  for (const Entry& entry : entries_) {
    if (entry.reservation) entry.reservation->set_open(true);
  }
}

void GradientSum::add_shard(std::int64_t shard) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (Entry& entry : entries_) {
    check_gradient_type(entry.parameter);
    at::Tensor gradient = std::exchange(entry.parameter.mutable_grad(), {});
    if (gradient.defined() && gradient.is_sparse()) {
      fail_invalid(
          "job.steps needs dense gradients, so that their sum has one order. Give embeddings "
          "sparse=False");
    }
    // A gradient that was allocated in another parameter's place is copied out before places are
    // filled.
    const bool is_stray =
        gradient.defined() && gradient.const_data_ptr() != entry.views[0].const_data_ptr() &&
        std::ranges::any_of(buffers_,
                            [&](const auto& lane) { return lies_in(gradient, lane->slots[0]); });
    const bool is_skewed = gradient.defined() && entry.reservation &&
                           gradient.const_data_ptr() == entry.views[0].const_data_ptr() &&
                           gradient.strides() != entry.views[0].strides();
    gradients.push_back(is_stray || is_skewed ? gradient.clone() : gradient);
    if (entry.reservation)
      entry.reservation->set_open(false);  // The first slot is taken from now on.
  }

  const std::size_t top = stack_.spans().size();
  const int additions = stack_.push({shard, shard + 1});
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const at::Tensor& gradient = gradients[i];
    const std::vector<at::Tensor>& views = entries_[i].views;
    if (gradient.defined()) used_[i / 8] = static_cast<char>(used_[i / 8] | 1 << i % 8);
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
    for (const auto& lane : buffers_) lane->slots[top - done - 1].add_(lane->slots[top - done]);
  }
}

void GradientSum::finish(const std::string& used) {
  const at::NoGradGuard no_grad;
  for (const auto& lane : buffers_) lane->sum(moves_);
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if ((used[i / 8] >> i % 8 & 1) != 0)
      entries_[i].parameter.mutable_grad() = entries_[i].views[0].alias();
  }
}

}  // namespace convoy::train
