#include "train/state/captured.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "base/checksum.h"
#include "base/error.h"
#include "train/state/stand_ins.h"

namespace convoy::train {
namespace {

using checkpoint::Shape;
using checkpoint::Sharing;

constexpr std::array<std::pair<at::ScalarType, std::string_view>, 16> kTypes{
    {{at::kFloat, "F32"},
     {at::kBFloat16, "BF16"},
     {at::kHalf, "F16"},
     {at::kDouble, "F64"},
     {at::kLong, "I64"},
     {at::kInt, "I32"},
     {at::kShort, "I16"},
     {at::kChar, "I8"},
     {at::kUInt64, "U64"},
     {at::kUInt32, "U32"},
     {at::kUInt16, "U16"},
     {at::kByte, "U8"},
     {at::kBool, "BOOL"},
     {at::kComplexFloat, "C64"},
     {at::kFloat8_e4m3fn, "F8_E4M3"},
     {at::kFloat8_e5m2, "F8_E5M2"}}};

at::ScalarType type_named(const std::string& name) {
  return std::ranges::find(kTypes, name, [](const auto& entry) { return entry.second; })->first;
}

}  // namespace

std::string Captured::add(const std::string& path, const at::Tensor& tensor, Sharing sharing,
                          const Shape& whole, const Shape& offsets) {
  const auto refuse = [&](const auto&... why) {
    fail_invalid("cannot save '", path, "': ", why...);
  };
  if (!tensor.defined() || tensor.is_meta()) refuse("the tensor has no values");
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    refuse("only dense tensors can be stored");
  const auto* type = std::ranges::find(kTypes, tensor.scalar_type(),
                                       [](const auto& entry) { return entry.first; });
  if (type == kTypes.end()) refuse("safetensors has no type ", c10::toString(tensor.scalar_type()));

  if (const auto other = sharing == Sharing::kReplicated ? StandIns::of(tensor) : std::nullopt) {
    if (other->whole_rows == 0) return add(path, other->values, sharing);
    Shape all = tensor.sizes().vec();
    Shape first(all.size());
    all[0] = other->whole_rows;
    first[0] = other->first_row;
    return add(path, other->values, Sharing::kShard, all, first);
  }

  // '@' is kept for a rank's own values, which other ranks cannot see when they choose names.
  const std::string plain = replace_all(path, "@", "%40");
  const auto named = [&](const std::string& stem) {
    return sharing == Sharing::kOwn ? checkpoint::own_name(stem, rank_) : stem;
  };
  std::string stem = plain;
  for (int copy = 2; !names_.insert(stem).second; ++copy) stem = concat(plain, '#', copy);

  const Shape shape = tensor.sizes().vec();
  const bool is_shard = sharing == Sharing::kShard || sharing == Sharing::kShardCopy;
  checkpoint::TensorInfo info{
      named(stem), std::string(type->second), is_shard ? whole : shape,
      is_shard ? checkpoint::Box{offsets, shape} : checkpoint::Box::all_of(shape), sharing};
  const int flavour =
      static_cast<int>(sharing) * 4 + (tensor.is_conj() ? 2 : 0) + (tensor.is_neg() ? 1 : 0);
  const Identity identity{tensor.storage().unsafeGetStorageImpl(),
                          tensor.storage_offset(),
                          tensor.scalar_type(),
                          info.whole,
                          tensor.strides().vec(),
                          flavour};
  if (const auto [first, is_new] = known_.emplace(identity, info.name); !is_new)
    info.tied_to = first->second;
  if (!tensor.is_cpu())
    streams_.emplace(tensor.device().index(),
                     at::accelerator::getCurrentStream(tensor.device().index()));
  sources_.push_back(tensor.requires_grad() ? tensor.detach() : tensor);
  return tensors.emplace_back(std::move(info)).name;
}

void Captured::copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows, std::byte* out) {
  const at::NoGradGuard no_grad;
  at::Tensor source = sources_[tensor];
  if (source.dim() > 0 && rows < source.size(0)) source = source.narrow(0, first_row, rows);
  if (!source.is_cpu()) return copy_from_accelerator(source, out);
  at::from_blob(out, source.sizes(), source.scalar_type()).copy_(source);
}

/// Through two pinned buffers: the device fills one while the host empties the other.
void Captured::copy_from_accelerator(const at::Tensor& source, std::byte* out) {
  constexpr std::int64_t kStagingBytes = std::int64_t{32} << 20;
  const c10::Stream stream = streams_.at(source.device().index());
  const c10::StreamGuard guard(stream);
  const at::Tensor bytes =
      source.resolve_conj().resolve_neg().contiguous().view(-1).view(at::kByte);
  at::Tensor staged;
  std::optional<c10::Event> arrived;
  for (std::int64_t at = 0; at < bytes.numel() || staged.defined(); at += kStagingBytes) {
    at::Tensor next;
    c10::Event next_arrived(source.device().type());
    if (at < bytes.numel()) {
      const at::Tensor chunk = bytes.slice(0, at, at + kStagingBytes);
      next = at::empty(chunk.sizes(), at::TensorOptions(at::kByte).pinned_memory(true))
                 .copy_(chunk, true);
      next_arrived.record(stream);
    }
    if (staged.defined()) {
      arrived->synchronize();
      at::from_blob(out + at - kStagingBytes, staged.sizes(), at::kByte).copy_(staged);
    }
    staged = next;
    arrived = std::move(next_arrived);
  }
}

std::uint64_t Captured::checksum() {
  Checksum sum;
  for (std::size_t index = 0; index < sources_.size(); ++index) {
    if (tensors[index].sharing == Sharing::kOwn || !tensors[index].tied_to.empty()) continue;
    const at::Tensor packed = sources_[index].cpu().contiguous();
    if (packed.numel() > 0)
      sum.add({static_cast<const char*>(packed.const_data_ptr()), packed.nbytes()});
  }
  return sum.value();
}

std::optional<std::string> Stored::own() const {
  return rank_ < manifest().world_size ? std::optional(manifest().parts[rank_].own) : std::nullopt;
}

Shape Stored::shape_of(const std::string& name) const {
  return reading_.about(resolve(name)).whole;
}

void check_fits(const std::string& path, const Shape& shape, at::ScalarType type,
                const Shape& stored_shape, at::ScalarType stored_type) {
  const bool converts =
      stored_type == type || (at::isFloatingType(stored_type) && at::isFloatingType(type));
  if (stored_shape == shape && converts) return;
  fail(ErrorKind::kMismatch, "the tensor '", path, "' is ", c10::toString(type), ' ',
       checkpoint::shape_text(shape), ", but in the checkpoint ", c10::toString(stored_type), ' ',
       checkpoint::shape_text(stored_shape));
}

void Stored::check_fits(const std::string& name, const std::string& path, const Shape& shape,
                        std::optional<at::ScalarType> type) const {
  const checkpoint::Piece& piece = reading_.about(resolve(name));
  train::check_fits(path, shape, type.value_or(type_named(piece.dtype)), piece.whole,
                    type_named(piece.dtype));
}

std::vector<at::Tensor> Stored::fetch(std::vector<checkpoint::Request> requests) const {
  for (checkpoint::Request& request : requests) request.name = resolve(request.name);
  const std::vector<Memory> memories = reading_.fetch(requests);
  std::vector<at::Tensor> fetched;
  for (std::size_t index = 0; index < requests.size(); ++index) {
    const checkpoint::Piece& piece = reading_.about(requests[index].name);
    fetched.push_back(at::from_blob(
        memories[index].get(), requests[index].box ? requests[index].box->shape : piece.whole,
        [held = memories[index]](void*) {}, type_named(piece.dtype)));
  }
  return fetched;
}

}  // namespace convoy::train
