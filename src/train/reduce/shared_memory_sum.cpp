#include "train/reduce/shared_memory_sum.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <numeric>

#include "collective/reduce.h"

namespace convoy::train {
namespace {

constexpr std::size_t kBlock = std::size_t{16} << 10;

bool lies_in(const at::Tensor& tensor, const at::Tensor& flat) {
  const auto* start = static_cast<const std::byte*>(flat.const_data_ptr());
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  return std::greater_equal()(data, start) && std::less()(data, start + flat.nbytes());
}

}  // namespace

SharedMemorySum::SharedMemorySum(Communicator& ranks, std::int64_t shards,
                                 const Tensors& parameters)
    : ReplicaSum(shards, parameters),
      ranks_(ranks),
      moves_(plan_sum(ranks.size(), shards)),
      reservations_(entries_.size()),
      scratch_(moves_.size() * kBlock) {
  std::size_t depth = 1;
  for (int rank = 0; rank < ranks.size(); ++rank)
    depth = std::max(depth, SpanStack::of(shards_of(rank, ranks.size(), shards), shards).deepest());
  for (const Lane& lane : lanes_) {
    buffers_.push_back(ranks.shared_memory().allocate(lane.count * lane.options.dtype().itemsize(),
                                                      static_cast<std::uint8_t>(depth)));
  }
  for (int slot = 0; std::cmp_less(slot, depth); ++slot) {
    add_slot([&](std::size_t lane) {
      return at::from_blob(
          address(lane, ranks.rank(), slot), {lanes_[lane].count},
          [held = buffers_[lane]](void*) {}, lanes_[lane].options);
    });
  }
  // In reverse, the order in which backward reaches the parameters and uses the reservations.
  for (std::size_t i = entries_.size(); i-- > 0;) {
    const Entry& entry = entries_[i];
    if (entry.views[0].nbytes() >= BucketReservation::kSmallestBytes)
      reservations_[i] = std::make_unique<BucketReservation>(entry.parameter, entry.views[0]);
  }
  std::vector<std::int64_t> loads(ranks.size());
  std::vector<std::size_t> by_size(entries_.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  const auto size_of = [this](std::size_t i) { return entries_[i].parameter.numel(); };
  std::ranges::stable_sort(by_size, std::greater(), size_of);
  for (const std::size_t i : by_size) {
    const auto least = std::ranges::min_element(loads);
    *least += size_of(i);
    if (least - loads.begin() == ranks.rank()) own_norms_.push_back(i);
  }
}

/// The last copy is the one on huge pages.
std::byte* SharedMemorySum::address(std::size_t lane, int rank, int slot) const {
  return buffers_[lane]->part(rank, buffers_[lane]->copies() - 1 - slot);
}

void SharedMemorySum::begin_step(const Dealing& dealing) {
  ReplicaSum::begin_step(dealing);
  for (const auto& reservation : reservations_) {
    if (reservation) reservation->set_open(true);
  }
}

void SharedMemorySum::add_shard(std::int64_t shard) {
  const at::NoGradGuard no_grad;
  Tensors gradients = take_gradients();
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (reservations_[i])
      reservations_[i]->set_open(false);  // The first slot is taken from now on.
    at::Tensor& gradient = gradients[i];
    const at::Tensor& place = entries_[i].views[0];
    if (!gradient.defined()) continue;
    // A gradient that was allocated in another parameter's place, or in its own with other strides,
    // is copied out before the places are filled.
    const bool is_misplaced = gradient.const_data_ptr() == place.const_data_ptr()
                                  ? gradient.strides() != place.strides()
                                  : std::ranges::any_of(lanes_, [&](auto& lane) {
                                      return lies_in(gradient, lane.slots[0]);
                                    });
    if (is_misplaced) gradient = gradient.clone();
  }
  push(shard, gradients);
}

void SharedMemorySum::finish(const std::string& used, bool /*is_flushed*/) {
  const auto size = static_cast<std::size_t>(ranks_.size());
  for (std::size_t lane = 0; size > 1 && lane < lanes_.size(); ++lane) {
    const std::size_t bytes = lanes_[lane].slots[0].nbytes();
    const std::size_t blocks = (bytes + kBlock - 1) / kBlock;
    const std::size_t end = std::min(bytes, blocks * (ranks_.rank() + 1) / size * kBlock);
    // Two spans need no partial sum, and so no blocks.
    const std::size_t stride = moves_.size() == 2 ? bytes : kBlock;
    for (std::size_t at = blocks * ranks_.rank() / size * kBlock; at < end; at += stride)
      sum_block(lane, at, std::min(stride, end - at));
  }
  if (size > 1) ranks_.barrier();
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (is_set(used, i)) entries_[i].parameter.mutable_grad() = entries_[i].views[0].alias();
  }
}

at::Tensor SharedMemorySum::norm(const Tensors& parameters) {
  if (ranks_.size() == 1 || entries_.empty()) return gradient_norm(parameters);
  const at::NoGradGuard no_grad;
  // A worker leaves 0 for each norm that another computes. Doubles hold the norms of every type.
  const at::Tensor norms = at::zeros({std::ssize(entries_)}, at::kDouble);
  for (const std::size_t i : own_norms_) {
    const at::Tensor& gradient = entries_[i].parameter.grad();
    if (gradient.defined()) norms.data_ptr<double>()[i] = norm_of(gradient).item<double>();
  }
  ranks_.all_reduce(norms, collective::ReduceOp::kSum);
  return gradient_norm(parameters, [&](const at::Tensor& parameter) {
    const std::optional<std::size_t> index = index_of(parameter);
    return index ? std::optional(norms.data_ptr<double>()[*index]) : std::nullopt;
  });
}

void SharedMemorySum::sum_block(std::size_t lane, std::size_t at, std::size_t bytes) {
  const collective::DataType type = data_type_of(lanes_[lane].slots[0]).value();
  const std::size_t count = bytes / collective::size_of(type);
  totals_.clear();
  for (int rank = 0; rank < ranks_.size(); ++rank) totals_.push_back(address(lane, rank, 0) + at);
  terms_.clear();
  for (const SumMove& move : moves_) {
    terms_.push_back(address(lane, move.rank, move.slot) + at);
    for (int done = 0; done < move.additions; ++done) {
      const bool is_total = &move == &moves_.back() && terms_.size() == 2;
      std::byte* const partial = &scratch_[(terms_.size() - 2) * kBlock];
      collective::reduce(type, collective::ReduceOp::kSum, std::span(terms_).last(2),
                         is_total ? std::span<std::byte* const>(totals_) : std::span(&partial, 1),
                         count);
      terms_.pop_back();
      terms_.back() = partial;
    }
  }
  for (int rank = 1; moves_.size() == 1 && rank < ranks_.size(); ++rank)
    std::memcpy(totals_[rank], totals_[0], bytes);
}

}  // namespace convoy::train
