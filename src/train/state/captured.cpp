#include "train/state/captured.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include "base/checksum.h"
#include "base/error.h"
#include "train/compat/parallel_copy.h"
#include "train/compat/tensors.h"
#include "train/state/save_overrides.h"

namespace convoy::train {
namespace {

using checkpoint::Comparison;
using checkpoint::Shape;
using checkpoint::Sharing;

constexpr std::int64_t kSampleElements = 1024;

/// The same memory as a type that torch can copy with any strides, which some 8-bit types are not.
at::Tensor as_copyable(const at::Tensor& tensor) {
  if (tensor.is_conj() || tensor.is_neg() || tensor.element_size() > 2) return tensor;
  return tensor.view(tensor.element_size() == 1 ? at::kByte : at::kShort);
}

std::uint64_t checksum_of_elements(const at::Tensor& tensor) {
  const at::Tensor packed = tensor.resolve_conj().resolve_neg().contiguous();
  return checksum_of({static_cast<const char*>(packed.const_data_ptr()), packed.nbytes()});
}

/// Takes every n-th index along each dimension, from a start that moves with the seed.
at::Tensor sample_of(at::Tensor sample, std::uint64_t seed) {
  while (sample.numel() > kSampleElements) {
    const at::IntArrayRef sizes = sample.sizes();
    const auto longest = std::ranges::max_element(sizes) - sizes.begin();
    const std::int64_t step = std::clamp<std::int64_t>(sample.numel() / kSampleElements, 2, 17);
    const auto start = static_cast<std::int64_t>(seed % std::min(step, sample.size(longest)));
    sample = sample.slice(longest, start, std::nullopt, step);
  }
  return sample;
}

}  // namespace

std::string Captured::add(const std::string& path, const at::Tensor& tensor, Sharing sharing,
                          Comparison comparison) {
  if (!tensor.defined() || tensor.is_meta())
    fail_invalid("cannot save '", path, "': the tensor has no values");
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    fail_invalid("cannot save '", path, "': only dense tensors can be stored. Keep its parts");
  // What Convoy itself adds to a state is the same on all ranks, or else only rank 0's counts.
  if (sharing == Sharing::kOwn || path.starts_with("convoy.")) comparison = Comparison::kNone;

  const auto other = sharing == Sharing::kReplicated ? SaveOverrides::of(tensor) : std::nullopt;
  const at::Tensor& values = other ? other->values : tensor;
  Shape whole = values.sizes().vec();
  LocalBox held{checkpoint::Box::all_of(whole), Shape(whole.size())};
  if (!other || other->whole_rows == 0)
    return add_shard(path, values, sharing, comparison, whole, {held});
  whole[0] = other->whole_rows;
  held.box.offsets[0] = other->first_row;
  return add_shard(path, values, Sharing::kShard, Comparison::kNone, whole, {held});
}

std::string Captured::add_shard(const std::string& path, const at::Tensor& local, Sharing sharing,
                                Comparison comparison, const Shape& whole,
                                const std::vector<LocalBox>& boxes) {
  const std::optional<std::string> type = stored_name_of(local.scalar_type());
  if (local.is_meta()) fail_invalid("cannot save '", path, "': the tensor has no values");
  if (!type) {
    fail_invalid("cannot save '", path, "': a checkpoint has no type ",
                 c10::toString(local.scalar_type()));
  }

  // '@' is kept for a rank's own values, which other ranks cannot see when they choose names.
  const std::string plain = replace_all(path, "@", "%40");
  const auto named = [&](const std::string& stem) {
    return sharing == Sharing::kOwn ? checkpoint::own_name(stem, rank_) : stem;
  };
  std::string stem = plain;
  for (int copy = 2; !names_.insert(stem).second; ++copy) stem = concat(plain, '#', copy);

  const int flavour =
      static_cast<int>(sharing) * 4 + (local.is_conj() ? 2 : 0) + (local.is_neg() ? 1 : 0);
  const Identity identity{storage_identity_of(local), local.storage_offset(),
                          local.scalar_type(),        whole,
                          local.strides().vec(),      flavour};
  const auto [first, is_new] = known_.emplace(identity, named(stem));
  if (!local.is_cpu())
    streams_.emplace(local.device().index(),
                     at::accelerator::getCurrentStream(local.device().index()));
  for (std::size_t index = 0; index < (is_new ? boxes.size() : 1); ++index) {
    const auto& [box, local_offsets] = boxes.at(index);
    at::Tensor source = as_copyable(local.requires_grad() ? local.detach() : local);
    for (std::size_t d = 0; boxes.size() > 1 && d < whole.size(); ++d)
      source = source.narrow(static_cast<std::int64_t>(d), local_offsets[d], box.shape[d]);
    sources_.push_back(std::move(source));
    tensors.push_back({named(checkpoint::box_name(stem, index)), *type, whole, box, sharing,
                       is_new ? "" : first->second, comparison});
  }
  return named(stem);
}

at::Tensor Captured::rows_of(std::size_t tensor, std::int64_t first_row, std::int64_t rows) const {
  const at::Tensor& source = sources_[tensor];
  return source.dim() > 0 && rows < source.size(0) ? source.narrow(0, first_row, rows) : source;
}

bool Captured::defer_copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows,
                          std::byte* out) {
  const at::NoGradGuard no_grad;
  if (!overlapped_) overlapped_.emplace();
  const bool is_buffer = tensors[tensor].sharing == Sharing::kBuffer;
  return overlapped_->add(tensors[tensor].name, rows_of(tensor, first_row, rows), is_buffer, out);
}

void Captured::copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows, std::byte* out) {
  const at::NoGradGuard no_grad;
  const at::Tensor source = rows_of(tensor, first_row, rows);
  const bool is_plain = source.is_contiguous() && !source.is_conj() && !source.is_neg();
  if (source.is_cpu() && is_plain)
    return copy_in_parallel(out, static_cast<const std::byte*>(source.const_data_ptr()),
                            source.nbytes());
  if (source.is_cpu()) {
    at::from_blob(out, source.sizes(), source.scalar_type()).copy_(source);
    return;
  }
  const c10::DeviceIndex device = source.device().index();
  readers_.try_emplace(device, streams_.at(device)).first->second.read(source, out);
}

void Captured::finish_copies() {
  for (auto& [device, reader] : readers_) reader.finish();
}

std::vector<std::uint64_t> Captured::checksums(const std::vector<std::size_t>& indices,
                                               std::optional<std::uint64_t> sample_seed) {
  const at::NoGradGuard no_grad;
  std::vector<std::uint64_t> sums(indices.size());
  std::map<c10::DeviceIndex, std::pair<std::vector<std::size_t>, std::vector<at::Tensor>>> hashes;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const at::Tensor& source = sources_[indices[i]];
    const at::Tensor elements = sample_seed ? sample_of(source, *sample_seed) : source;
    if (!source.is_cpu()) {
      auto& [places, results] = hashes[source.device().index()];
      places.push_back(i);
      results.push_back(hash_on_device(elements));
    } else {
      sums[i] = sample_seed || source.is_contiguous() ? checksum_of_elements(elements)
                                                      : checksum_by_rows(indices[i]);
    }
  }
  for (const auto& [device, of_device] : hashes) {
    const at::Tensor results = at::stack(of_device.second).cpu();
    const auto* next = results.const_data_ptr<std::int64_t>();
    for (const std::size_t place : of_device.first) sums[place] = *next++;
  }
  return sums;
}

std::uint64_t Captured::checksum() {
  std::vector<std::size_t> shared;
  for (std::size_t index = 0; index < sources_.size(); ++index) {
    const Sharing sharing = tensors[index].sharing;
    if (sharing != Sharing::kOwn && !is_shard(sharing) && tensors[index].tied_to.empty())
      shared.push_back(index);
  }
  Checksum sum;
  for (const std::uint64_t each : checksums(shared, std::nullopt)) sum.add(checksum_text(each));
  return sum.value();
}

}  // namespace convoy::train
