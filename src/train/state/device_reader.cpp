#include "train/state/device_reader.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>

#include "train/comm/streams.h"

namespace convoy::train {
namespace {

/// Also the most that a hash works on at a time, which bounds its temporary tensors.
constexpr std::int64_t kStagingBytes = std::int64_t{32} << 20;
constexpr Duration kDeviceTimeout = 30min;

/// Always the same one, since torch's allocator keeps freed memory apart for each stream.
c10::Stream reading_stream_of(at::Device device) {
  static std::mutex mutex;
  static std::unordered_map<at::Device, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  return streams.try_emplace(device, side_stream_of(device)).first->second;
}

at::Tensor packed_bytes_of(const at::Tensor& tensor) {
  return tensor.resolve_conj()
      .resolve_neg()
      .contiguous()
      .as_strided({tensor.numel()}, {1})
      .view(at::kByte);
}

}  // namespace

DeviceReader::DeviceReader(c10::Stream source) : stream_(reading_stream_of(source.device())) {
  c10::Event written(source.device_type());
  written.record(source);
  written.block(stream_);
}

void DeviceReader::read(const at::Tensor& tensor, std::byte* out) {
  const c10::StreamGuard guard(stream_);
  const at::Tensor bytes = packed_bytes_of(tensor);
  for (std::int64_t done = 0; done < bytes.numel();) {
    if (buffers_[0].used == kStagingBytes) switch_buffers();
    Staging& buffer = buffers_[0];
    if (!buffer.pinned.defined())
      buffer.pinned = at::empty({kStagingBytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    const std::int64_t count = std::min(bytes.numel() - done, kStagingBytes - buffer.used);
    buffer.pinned.narrow(0, buffer.used, count).copy_(bytes.narrow(0, done, count), true);
    buffer.deliveries.push_back({buffer.used, count, out + done});
    buffer.used += count;
    done += count;
  }
}

void DeviceReader::switch_buffers() {
  buffers_[0].filled = std::make_unique<c10::Event>(stream_.device_type());
  buffers_[0].filled->record(stream_);
  std::swap(buffers_[0], buffers_[1]);
  Staging& older = buffers_[0];
  if (older.used > 0) wait_for_event(*older.filled, kDeviceTimeout);
  // Torch's copy uses all of the worker's threads.
  for (const auto& [offset, bytes, out] : std::exchange(older.deliveries, {}))
    at::from_blob(out, {bytes}, at::kByte).copy_(older.pinned.narrow(0, offset, bytes));
  older.used = 0;
}

void DeviceReader::finish() {
  while (buffers_[0].used > 0 || buffers_[1].used > 0) switch_buffers();
}

/// Each 64-bit word is offset by its position and then mixed, and the results are added. Integer
/// sums wrap around, so they do not depend on their order.
at::Tensor hash_on_device(const at::Tensor& tensor) {
  constexpr std::int64_t kWord = sizeof(std::int64_t);
  constexpr std::array<std::int64_t, 3> kOdd{0x5e37'79b9'7f4a'7c15, 0x3f58'476d'1ce4'e5b9,
                                             0x14d0'49bb'1331'11eb};
  const at::Tensor bytes = packed_bytes_of(tensor);
  const at::Tensor sum = at::zeros({}, bytes.options().dtype(at::kLong));
  for (std::int64_t at = 0; at < bytes.numel(); at += kStagingBytes) {
    at::Tensor chunk = bytes.slice(0, at, at + kStagingBytes);
    const std::int64_t words = (chunk.numel() + kWord - 1) / kWord;
    if (chunk.numel() % kWord != 0 || chunk.storage_offset() % kWord != 0) {
      const at::Tensor padded = at::zeros({words * kWord}, chunk.options());
      padded.narrow(0, 0, chunk.numel()).copy_(chunk);
      chunk = padded;
    }
    const at::Tensor mixed = at::arange(at / kWord, at / kWord + words, sum.options());
    mixed.mul_(kOdd[0]).add_(chunk.view(at::kLong));
    // The shifted copy is masked, since a shift of a signed number repeats its sign.
    for (const std::int64_t factor : {kOdd[1], kOdd[2]})
      mixed.bitwise_xor_(mixed.bitwise_right_shift(31).bitwise_and_(0x1'ffff'ffff)).mul_(factor);
    sum.add_(mixed.sum());
  }
  return sum;
}

}  // namespace convoy::train
