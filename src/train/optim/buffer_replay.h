#pragma once

#include "train/compat/tensors.h"
#include "train/optim/tensors.h"

namespace convoy::train {

/// Lets a forward pass be run again with the buffers that it first saw, and without changing them a
/// second time. Construct it before the first run.
class BufferReplay {
 public:
  explicit BufferReplay(const TensorList& buffers) {
    for (const at::Tensor& buffer : buffers) {
      if (buffer.defined()) kept_.push_back({buffer, buffer.detach().clone(), version_of(buffer)});
    }
  }

  /// Drops the copies of large buffers that did not change, such as masks. Small buffers are always
  /// kept, since batch norm updates its statistics without raising their version counter.
  void after_first_run() {
    constexpr std::int64_t kSmall = std::int64_t{1} << 15;
    std::erase_if(kept_, [](const Kept& kept) {
      return kept.buffer.numel() > kSmall && version_of(kept.buffer) == kept.version;
    });
  }

  void begin_run() {
    for (const Kept& kept : kept_) substitution_.put(kept.buffer, kept.before.clone(), {});
  }
  void end_run() { substitution_.end(); }

 private:
  struct Kept {
    at::Tensor buffer;
    at::Tensor before;
    std::int64_t version;
  };
  std::vector<Kept> kept_;
  Substitution substitution_;
};

}  // namespace convoy::train
