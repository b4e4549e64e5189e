#include "train/parallel/buckets.h"

#include "base/text.h"
#include "train/parallel/bucket_plan.h"

namespace convoy::train {
namespace {

/// Gradients are aligned as torch aligns a tensor of its own.
constexpr std::int64_t kAlignment = 64;

std::size_t bytes_in(double mebibytes) {
  return static_cast<std::size_t>(std::min(mebibytes, 1e9) * (1 << 20));
}

std::int64_t padded_count(const at::Tensor& tensor) {
  const std::int64_t unit = kAlignment / tensor.element_size();
  return (tensor.numel() + unit - 1) / unit * unit;
}

/// Autograd and fused optimizers want a gradient laid out like its parameter.
at::Tensor view_like(const at::Tensor& parameter, const at::Tensor& flat, std::int64_t offset) {
  return parameter.is_non_overlapping_and_dense()
             ? flat.as_strided(parameter.sizes(), parameter.strides(), offset)
             : flat.narrow(0, offset, parameter.numel()).view(parameter.sizes());
}

}  // namespace

Buckets::Buckets(Exchange& exchange, const std::vector<NamedTensor>& parameters,
                 const DataParallelOptions& options)
    : exchange_(&exchange), places_(parameters.size()) {
  const auto deserves_loan = [&](const at::Tensor& tensor) {
    return tensor.nbytes() >= GradientLoan::kSmallestBytes &&
           exchange.shares_memory(tensor.device());
  };
  std::vector<std::size_t> dense;
  std::vector<PlanItem> items;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (parameters[index].sparse_gradient) continue;
    const at::Tensor& tensor = parameters[index].tensor;
    dense.push_back(index);
    items.push_back({tensor.nbytes(), concat(tensor.dtype().name(), tensor.device().str()),
                     deserves_loan(tensor)});
  }
  for (const auto& members : plan_buckets(items, bytes_in(options.comm_buffer_size),
                                          bytes_in(options.last_comm_buffer_size))) {
    const at::Tensor& first = parameters[dense[members[0]]].tensor;
    const bool lends = deserves_loan(first);
    std::int64_t count = 0;
    for (const std::size_t item : members) count += padded_count(parameters[dense[item]].tensor);
    const auto copies =
        exchange.make_bucket(lends ? first.numel() : count, first.options(), lends ? 2 : 1);
    const at::Tensor& flat = copies[0];
    std::int64_t offset = 0;
    for (const std::size_t item : members) {
      const at::Tensor& tensor = parameters[dense[item]].tensor;
      places_[dense[item]] = {view_like(tensor, flat, offset), buckets_.size()};
      offset += padded_count(tensor);
    }
    buckets_.push_back({.flat = flat, .members = members.size()});
    if (!lends) continue;
    buckets_.back().lent = copies[1];
    buckets_.back().loan = std::make_unique<GradientLoan>(first, copies[1]);
  }
}

void Buckets::begin(std::optional<at::ScalarType> wire_type) {
  started_ = 0;
  for (auto& bucket : buckets_) {
    bucket.missing = bucket.members;
    const at::Tensor& flat = bucket.flat;
    if (!wire_type || !flat.is_floating_point() || flat.element_size() <= 2) {
      bucket.wire.reset();
    } else if (!bucket.wire.defined() || bucket.wire.scalar_type() != *wire_type) {
      bucket.wire = exchange_->make_bucket(flat.numel(), flat.options().dtype(wire_type), 1)[0];
    }
  }
}

void Buckets::put(std::size_t index, const at::Tensor& parameter) {
  const Place& place = places_[index];
  if (!place.view.defined()) return;
  at::Tensor& gradient = parameter.mutable_grad();
  Bucket& bucket = buckets_[place.bucket];
  bucket.in_lent = bucket.loan && gradient.defined() && gradient.layout() == at::kStrided &&
                   gradient.data_ptr() == bucket.lent.data_ptr() &&
                   gradient.strides() == place.view.strides();
  if (bucket.loan) bucket.loan->note_arrival();
  --bucket.missing;
  if (bucket.in_lent) return;
  if (!gradient.defined()) {
    place.view.zero_();
  } else if (gradient.is_sparse()) {
    place.view.zero_().add_(gradient);
    gradient = alias(index);
  } else if (!gradient.is_set_to(place.view)) {
    place.view.copy_(gradient);
    gradient = alias(index);
  }
}

void Buckets::start_full_buckets(bool async) {
  for (; started_ < buckets_.size() && buckets_[started_].missing == 0; ++started_) {
    Bucket& bucket = buckets_[started_];
    bucket.work = exchange_->start_mean(
        bucket.wire.defined() ? bucket.wire.copy_(bucket.gradients()) : bucket.gradients(), async);
  }
}

void Buckets::finish() {
  start_full_buckets(false);
  for (auto& bucket : buckets_) {
    Exchange::finish(std::exchange(bucket.work, WorkPtr()), bucket.flat.device());
    if (bucket.wire.defined()) bucket.gradients().copy_(bucket.wire);
  }
}

}  // namespace convoy::train
