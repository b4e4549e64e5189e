#include "train/reduce/sharded_sum.h"

#include <ATen/ATen.h>

#include "base/checksum.h"
#include "base/error.h"
#include "base/warn_once.h"
#include "train/compat/distributed.h"
#include "train/compat/gradient_type.h"
#include "train/reduce/exchange.h"

namespace convoy::train {
namespace {

/// The most that one worker receives at a time, beside a single larger parameter for a norm. In
/// shared memory a chunk is small enough to stay in the cache through all its copies.
std::int64_t chunk_bytes_on(at::Device device, const Communicator& ranks) {
  if (!device.is_cpu()) return 64 << 20;
  return ranks.on_one_machine() ? 512 << 10 : stretch_bytes(ranks.size()) * ranks.size();
}

/// The length of one of `count` pieces. As with torch.chunk, the last may be short or empty.
std::int64_t piece_length(std::int64_t whole, std::int64_t count, std::int64_t index) {
  const std::int64_t usual = (whole + count - 1) / count;
  return std::clamp<std::int64_t>(whole - usual * index, 0, usual);
}

at::Tensor padded_to(const at::Tensor& tensor, std::int64_t length) {
  const std::int64_t missing = length - tensor.size(-1);
  return missing == 0 ? tensor : at::constant_pad_nd(tensor, {0, missing});
}

void check_length(const PartialSums& sums, std::int64_t length) {
  if (!sums.sums().empty() && sums.sums()[0].numel() != length)
    fail_invalid(kShardedGradientsDiffer);
}

/// The elements of all parts in turn, as a flat tensor of bytes. A single contiguous part is not
/// copied.
at::Tensor joined_bytes(const std::vector<at::Tensor>& parts, const at::Tensor& like) {
  if (parts.empty()) return flat_bytes(like.new_empty({0}));
  return flat_bytes(parts.size() == 1 ? parts[0].contiguous() : at::cat(parts));
}

}  // namespace

ShardedSum::ShardedSum(Communicator& ranks, GroupPtr group, std::int64_t shards,
                       const Sharding& sharding, const Tensors& parameters)
    : ranks_(ranks),
      group_(std::move(group)),
      shards_(shards),
      sharding_(sharding),
      parameters_(parameters),
      places_(ranks.size()) {
  for (std::int64_t replica = 0; replica < std::ssize(sharding.mesh); ++replica) {
    std::int64_t piece = 0;
    for (const int rank : sharding.mesh[replica]) places_.at(rank) = {replica, piece++};
  }
  for (std::int64_t first = 0; first < shards; first += ranks.size()) {
    SpansByRank spans(ranks.size());
    for (std::int64_t shard = first; shard < std::min(shards, first + ranks.size()); ++shard)
      spans[shard - first] = {{shard, shard + 1}};
    routes_.push_back(plan_route(ranks.rank(), spans, ranks.machines(), shards));
  }
}

void ShardedSum::begin_step(const Dealing& /*dealing*/) {
  round_ = 0;
  has_counted_ = false;
  calls_.clear();
  sums_.clear();
  whole_totals_.clear();
}

/// `sent` has the bytes for all ranks in turn. On one machine it may have a tensor for each rank
/// instead, which saves a copy. `longest` is the most bytes that any rank sends to another.
void ShardedSum::all_to_all(at::Tensor& received, Tensors sent, Hop& sizes, std::int64_t longest) {
  if (is_in_shared_memory(received)) {
    if (sent.size() == 1) sent = sent[0].split_with_sizes(sizes.leaving);
    std::vector<std::span<const std::byte>> leaving;
    for (const at::Tensor& each : sent)
      leaving.emplace_back(static_cast<const std::byte*>(each.const_data_ptr()), each.nbytes());
    ranks_.shared_memory().all_to_all(leaving, static_cast<std::byte*>(received.data_ptr()),
                                      sizes.arriving, longest);
  } else if (ranks_.size() == 1) {
    received.copy_(sent[0]);
  } else {
    Exchange::finish(all_to_all_flat(*group_, received, sent[0], sizes.arriving, sizes.leaving),
                     received.device());
  }
}

void ShardedSum::add_stretches(PartialSums& sums, const at::Tensor& rows) {
  const AllToAll send = [&](at::Tensor& received, at::Tensor& sent, Hop& sizes) {
    all_to_all(received, {sent}, sizes, rows.size(1) * rows.element_size());
    return WorkPtr();
  };
  const bool has_shard = round_ * ranks_.size() + ranks_.rank() < shards_;
  StretchExchange exchange(routes_.at(round_), shards_, send,
                           rows.unsqueeze(1).narrow(1, 0, has_shard ? 1 : 0));
  exchange.advance();
  check_length(sums, rows.size(1));
  exchange.add_to(sums);
}

std::optional<Span> ShardedSum::span_of_round() const {
  const Span round{round_ * ranks_.size(), (round_ + 1) * ranks_.size()};
  const bool is_one_span =
      round.end <= shards_ && SpanStack::of(round, shards_).spans().size() == 1;
  return is_one_span ? std::optional(round) : std::nullopt;
}

void ShardedSum::add_span(PartialSums& sums, Span span, const Tensors& rows,
                          const at::Tensor& place) {
  std::vector<const std::byte*> inputs;
  for (const at::Tensor& row : rows)
    inputs.push_back(static_cast<const std::byte*>(row.const_data_ptr()));
  const collective::DataType type = data_type_of(place).value();
  ranks_.shared_memory().reduce_scatter(inputs, static_cast<std::byte*>(place.data_ptr()),
                                        place.nbytes() / collective::size_of(type), type,
                                        collective::ReduceOp::kSum, collective::Order::kPairwise);
  check_length(sums, place.numel());
  sums.push(span, place);
}

at::Tensor ShardedSum::finish_round(PartialSums& sums) const {
  if (!is_last_round()) {
    sums.compact();
    return {};
  }
  if (!sums.is_complete()) fail_invalid(kShardedGradientsDiffer);
  return std::exchange(sums, PartialSums(shards_)).sums()[0];
}

void ShardedSum::reduce_scatter(std::int64_t unit, const at::Tensor& output,
                                const at::Tensor& input, bool counts) {
  const at::NoGradGuard no_grad;
  const int call = calls_[unit]++;
  if (call > 0 && ranks_.rank() == 0) {
    warn_once(
        "FSDP2 has reduced a gradient twice in one shard. The bits are the same on any number of "
        "workers, but not those of the unsharded model. For that, add the losses and call "
        "step.backward once");
  }
  if (!counts) input.zero_();
  has_counted_ |= counts;
  // Under HSDP the replicas divide a piece among themselves, and FSDP then adds their outputs. Each
  // fills the others' parts with -0, which unlike 0 changes no number's sign.
  const std::int64_t replicas = std::ssize(sharding_.mesh);
  const std::int64_t length = output.numel();
  const std::int64_t stretch = (length + replicas - 1) / replicas;
  const at::Tensor pieces =
      padded_to(input.view({std::ssize(sharding_.mesh[0]), length}), stretch * replicas);
  const std::int64_t most = std::max<std::int64_t>(
      chunk_bytes_on(input.device(), ranks_) / input.element_size() / ranks_.size(), 1);
  const std::optional<Span> span =
      is_in_shared_memory(input) && data_type_of(input) ? span_of_round() : std::nullopt;
  if (replicas > 1) output.fill_(-0.0);
  for (std::int64_t first = 0; first < stretch; first += most) {
    const std::int64_t width = std::min(most, stretch - first);
    Tensors rows;
    for (const auto& [replica, piece] : places_)
      rows.push_back(pieces[piece].narrow(0, replica * stretch + first, width));
    PartialSums& sums = sums_.try_emplace({unit, call, first}, shards_).first->second;
    const at::Tensor own =
        output.slice(0, places_[ranks_.rank()].replica * stretch + first).slice(0, 0, width);
    if (span) {
      const bool fits_output = is_last_round() && own.numel() == width;
      add_span(sums, *span, rows, fits_output ? own : input.new_empty({width}));
    } else {
      add_stretches(sums, at::stack(rows));
    }
    const at::Tensor total = finish_round(sums);
    if (total.is_same(own)) continue;
    total.defined() ? own.copy_(total.narrow(0, 0, own.numel())) : own.zero_();
  }
}

void ShardedSum::add_shard(std::int64_t /*shard*/) {
  const at::NoGradGuard no_grad;
  if (round_ == 0) clear_used(parameters_.size());
  std::string kinds;
  std::map<std::pair<at::ScalarType, std::string>, std::vector<std::size_t>> whole;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& parameter = parameters_[i];
    if (sharding_.piece_of(parameter)) {
      kinds += parameter.grad().defined() ? 's' : '-';
      if (has_counted_) mark_used(i);
      if (!is_last_round()) parameter.mutable_grad().reset();
    } else if (parameter.requires_grad() || parameter.grad().defined()) {
      kinds += 'w';
      whole[{gradient_type(parameter), parameter.device().str()}].push_back(i);
    } else {
      kinds += '-';
    }
  }
  if (round_ > 0 && kinds != kinds_) fail_invalid(kShardedGradientsDiffer);
  kinds_ = kinds;
  for (const auto& [kind, indices] : whole) sum_whole_gradients(indices);
  calls_.clear();
  ++round_;
}

/// For parameters that FSDP ignores, or that belong to another module.
void ShardedSum::sum_whole_gradients(const std::vector<std::size_t>& indices) {
  Tensors parts;
  for (const std::size_t i : indices) {
    const at::Tensor gradient = std::exchange(parameters_[i].mutable_grad(), {});
    if (gradient.defined()) mark_used(i);
    parts.push_back(gradient.defined()
                        ? gradient.to_dense().reshape(-1)
                        : at::zeros({parameters_[i].numel()},
                                    gradient_options(parameters_[i]).requires_grad(false)));
  }
  const at::Tensor flat = at::cat(parts);
  const std::int64_t stretch = flat.numel() / ranks_.size() + 1;
  const auto unit = -1 - static_cast<std::int64_t>(indices[0]);
  PartialSums& sums = sums_.try_emplace({unit, 0, 0}, shards_).first->second;
  add_stretches(sums, padded_to(flat, stretch * ranks_.size()).view({-1, stretch}));
  at::Tensor own = finish_round(sums);
  if (!own.defined()) return;
  const at::Tensor total = Exchange(group_, own.device()).gather_flat(own).view(-1);
  std::int64_t offset = 0;
  for (const std::size_t i : indices) {
    const at::Tensor& parameter = parameters_[i];
    whole_totals_[i] =
        at::empty_like(parameter.detach(), flat.options())
            .copy_(total.narrow(0, offset, parameter.numel()).view(parameter.sizes()));
    offset += parameter.numel();
  }
}

std::uint64_t ShardedSum::layout() const { return checksum_of(kinds_); }

void ShardedSum::finish(const std::string& used, bool /*is_flushed*/) {
  const auto is_unfinished = [](const auto& entry) { return !entry.second.sums().empty(); };
  if (std::ranges::any_of(sums_, is_unfinished)) fail_invalid(kShardedGradientsDiffer);
  // If no shard had any weight, zeros would still make AdamW move the parameters.
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (!is_set(used, index)) parameters_[index].mutable_grad().reset();
  }
  for (const auto& [index, total] : std::exchange(whole_totals_, {})) {
    if (is_set(used, index)) parameters_[index].mutable_grad() = total;
  }
}

GradientSum::Tensors ShardedSum::own_gradients(const Tensors& parameters) const {
  Tensors gradients = gradients_of(parameters);
  for (at::Tensor& gradient : gradients) {
    if (const auto piece = sharding_.piece_of(gradient)) gradient = piece->first;
  }
  return gradients;
}

at::Tensor ShardedSum::norm(const Tensors& parameters) {
  const at::NoGradGuard no_grad;
  const Tensors gradients = gradients_of(parameters);
  if (gradients.empty()) return at::zeros({});
  const at::Device device = gradients[0].device();
  // A rank leaves 0 for each norm that another computes. Doubles hold the norms of every type.
  Tensors norms(gradients.size(), at::zeros({}, at::device(device).dtype(at::kDouble)));
  at::ScalarType type = at::kFloat;
  // What a rank gathers at a time stays well below its own part of the gradients.
  std::int64_t bytes = 0;
  for (const at::Tensor& gradient : gradients) bytes += gradient.numel() * gradient.element_size();
  const std::int64_t enough =
      std::min(chunk_bytes_on(device, ranks_) / 2,
               std::max<std::int64_t>(bytes / ranks_.size() / 8, 256 << 10));
  std::vector<Gathered> batch;
  std::vector<std::int64_t> loads(ranks_.size());
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const at::Tensor& gradient = gradients[index];
    type = at::promote_types(type, c10::toRealValueType(gradient.scalar_type()));
    const auto piece = sharding_.piece_of(gradient);
    if (!piece) {
      if (ranks_.rank() == 0) norms[index] = norm_of(gradient);
      continue;
    }
    if (!batch.empty() && (std::ranges::min(loads) >= enough ||
                           !batch[0].piece.options().type_equal(piece->first.options()))) {
      compute_norms(std::exchange(batch, {}), norms);
      std::ranges::fill(loads, 0);
    }
    const auto least = std::ranges::min_element(loads);
    *least += gradient.numel() * gradient.element_size();
    batch.push_back({index, static_cast<int>(least - loads.begin()), piece->first, piece->second,
                     gradient.sizes().vec()});
  }
  if (!batch.empty()) compute_norms(batch, norms);
  for (at::Tensor& each : norms) each = each.to(device, at::kDouble);
  Tensors all{at::stack(norms)};
  if (ranks_.size() > 1) Exchange::finish(group_->allreduce(all), device);
  return at::linalg_vector_norm(all[0].to(type));
}

void ShardedSum::compute_norms(const std::vector<Gathered>& batch, Tensors& norms) {
  const std::vector<int>& row = sharding_.mesh[places_[ranks_.rank()].replica];
  const auto shape_of = [&](const Gathered& each, std::int64_t piece) {
    std::vector<std::int64_t> shape = each.whole;
    shape[each.dim] = piece_length(shape[each.dim], std::ssize(row), piece);
    return shape;
  };
  const std::int64_t element = batch[0].piece.element_size();
  Hop sizes{std::vector<std::int64_t>(ranks_.size()), std::vector<std::int64_t>(ranks_.size())};
  std::vector<std::int64_t> longest(ranks_.size());
  std::vector<Tensors> leaving(ranks_.size());
  for (const Gathered& each : batch) {
    longest[each.owner] += c10::multiply_integers(shape_of(each, 0)) * element;
    if (places_[each.owner].replica != places_[ranks_.rank()].replica) continue;
    leaving[each.owner].push_back(each.piece.reshape(-1));
    sizes.leaving[each.owner] += each.piece.numel() * element;
    for (std::int64_t piece = 0; each.owner == ranks_.rank() && piece < std::ssize(row); ++piece)
      sizes.arriving[row[piece]] += c10::multiply_integers(shape_of(each, piece)) * element;
  }
  std::vector<std::int64_t> offsets(ranks_.size() + 1);
  for (int rank = 0; rank < ranks_.size(); ++rank)
    offsets[rank + 1] = offsets[rank] + sizes.arriving[rank] / element;
  const at::Tensor arrived = batch[0].piece.new_empty({offsets.back()});
  if (!is_in_shared_memory(arrived)) {
    Tensors all;
    for (const Tensors& parts : leaving) all.insert(all.end(), parts.begin(), parts.end());
    leaving = {all};
  }
  Tensors sent;
  for (const Tensors& parts : leaving) sent.push_back(joined_bytes(parts, arrived));
  at::Tensor received = flat_bytes(arrived);
  all_to_all(received, std::move(sent), sizes, std::ranges::max(longest));

  for (const Gathered& each : batch) {
    if (each.owner != ranks_.rank()) continue;
    Tensors pieces;
    for (std::int64_t piece = 0; piece < std::ssize(row); ++piece) {
      const std::vector<std::int64_t> shape = shape_of(each, piece);
      std::int64_t& offset = offsets[row[piece]];
      pieces.push_back(arrived.narrow(0, offset, c10::multiply_integers(shape)).view(shape));
      offset += pieces.back().numel();
    }
    // A single gradient that is cut by rows has arrived whole.
    const bool is_whole = each.dim == 0 && arrived.numel() == c10::multiply_integers(each.whole) &&
                          std::ranges::is_sorted(row);
    norms[each.index] =
        norm_of(is_whole ? arrived.view(each.whole) : at::cat(pieces, each.dim).contiguous());
  }
}

}  // namespace convoy::train
