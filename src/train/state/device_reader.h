#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <array>
#include <memory>
#include <vector>

namespace convoy::train {

/// Copies tensors from one accelerator into ordinary memory, on a side stream and through two
/// pinned buffers: the device fills one while the host empties the other. Small tensors share a
/// buffer, so the host waits once for each buffer and not for each tensor.
class DeviceReader {
 public:
  /// The copies see all that has been queued on `source` so far.
  explicit DeviceReader(c10::Stream source);

  /// Queues a copy of the tensor's elements in row-major order. The tensor must not change, and
  /// `out` must stay, until `finish` has returned.
  void read(const at::Tensor& tensor, std::byte* out);
  void finish();

 private:
  struct Delivery {
    std::int64_t offset;
    std::int64_t bytes;
    std::byte* out;
  };
  struct Staging {
    at::Tensor pinned;
    std::int64_t used = 0;
    std::vector<Delivery> deliveries;
    std::unique_ptr<c10::Event> filled;
  };

  void switch_buffers();

  c10::Stream stream_;
  std::array<Staging, 2> buffers_;  ///< The device is filling the first.
};

/// Starts to hash a tensor's elements on its accelerator, and returns an int64 scalar there. The
/// result can be compared only with others from this function.
at::Tensor hash_on_device(const at::Tensor& tensor);

}  // namespace convoy::train
