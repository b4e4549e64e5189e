#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <map>

#include "base/clock.h"
#include "train/state/device_reader.h"

namespace convoy::train {

/// Copies tensors into a snapshot on another thread, while the next step runs.
///
/// Whatever would change such a tensor first waits for the copy: an optimizer's step, and any
/// operator of torch that writes to it, also through `.data` or a view. Code that writes by a raw
/// pointer outside an optimizer's step cannot be held up. It is noticed afterwards, by the tensor's
/// version or by a sample of its bytes, and then this process overlaps no further copy.
class OverlappedCopy {
 public:
  OverlappedCopy();
  OverlappedCopy(const OverlappedCopy&) = delete;
  OverlappedCopy& operator=(const OverlappedCopy&) = delete;
  ~OverlappedCopy();

  /// Returns false if the caller must copy the tensor now.
  bool add(const std::string& name, const at::Tensor& tensor, bool is_buffer, std::byte* out);
  /// From now on, writes wait.
  void guard();
  /// On another thread: copies, and lets writes go on. Returns false if a tensor has changed.
  bool run();

  /// For a language whose optimizers may write by raw pointers. From now on copies overlap only
  /// while `before_update` is being called, which a compiled or recorded update does not do.
  static void expect_announced_updates();
  /// Waits for the copy that is under way, if there is one.
  static void before_update();
  /// For how long writes have waited since the last call.
  static Duration take_time_waited();

 private:
  using Sample = std::array<std::uint64_t, 32>;
  struct Entry {
    std::string name;
    at::Tensor tensor;
    std::byte* out;
    std::int64_t version = 0;
    Sample sample{};
  };
  class Guard;

  static Sample sample_of(const void* data, std::size_t bytes);
  [[nodiscard]] static bool has_changed(const Entry& entry);

  bool is_allowed_;
  std::vector<Entry> entries_;
  std::int64_t cloned_bytes_ = 0;
  std::map<c10::DeviceIndex, DeviceReader> readers_;
  std::unique_ptr<Guard> guard_;
};

}  // namespace convoy::train
