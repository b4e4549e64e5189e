#pragma once

#include <functional>
#include <optional>

#include "train/comm/communicator.h"

namespace convoy::train {

/// What a shard has done to a buffer.
enum class BufferChange : std::uint8_t {
  kUnchanged,
  kChangedInPlace,
  kGivenOtherMemory,  ///< As by `buffer.data = ...`.
  kReplaced,
};
using BufferChanges = std::vector<BufferChange>;  ///< By buffer.

/// Keeps modules' buffers, such as batch norm's statistics, independent of who ran which shard.
/// Every shard starts from the values that the step began with, and the new values of the first
/// shard with samples win.
///
/// A CPU buffer is sent only if it has changed. One on an accelerator is always sent, since the
/// host would have to wait for the device to learn that.
///
/// Each call takes the buffers anew, since a module may replace one in its forward pass. The old
/// tensor is then put back for the next shard, with its strides and whatever shares its memory. At
/// the commit every worker replaces it, also one that has run no shard. The new tensor has memory
/// of its own, since the shard's may be an input or a constant of the script.
class StepBuffers {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Puts another tensor in the place of the buffer with this index.
  using Setter = std::function<void(std::size_t, const at::Tensor&)>;

  void begin_step(const Tensors& buffers);
  /// Goes back to the tensors and values of the step's start, and keeps those of the first shard
  /// that `may_win`. Throws if the shard has tied a buffer to another one or to a parameter.
  void after_shard(const Tensors& buffers, const Tensors& parameters, const Setter& set,
                   bool may_win);

  /// On a rank that has kept a shard's values, what that shard did.
  [[nodiscard]] const BufferChanges& changed() const { return changed_; }
  /// Sends that rank's new values. For an accelerator's buffers that is only enqueued.
  void share(Communicator& ranks, int root, const BufferChanges& changed);
  void apply(const Tensors& buffers, const Setter& set);

 private:
  /// A buffer as a shard finds it.
  struct Origin {
    /// A constant buffer cannot be put back, so it must not change. A sparse one is an example.
    [[nodiscard]] bool is_constant() const { return version.has_value(); }

    at::Tensor object;
    at::Tensor memory;                    ///< It stays when the object gets other memory.
    std::optional<std::int64_t> version;  ///< Of a constant buffer, which has no `memory`.
  };

  [[nodiscard]] BufferChange change_of(std::size_t index, const at::Tensor& buffer) const;
  void refuse_new_tie(std::size_t index, const Tensors& buffers, const Tensors& parameters) const;
  void put_back(std::size_t index, const at::Tensor& buffer, const Setter& set);
  void make_room();

  Tensors start_;
  std::vector<Origin> origins_;  ///< By buffer.
  BufferChanges changed_;
  bool has_kept_ = false;
  Tensors new_values_;  ///< By buffer: a view into one of `messages_`, or undefined.
  Tensors messages_;    ///< Bytes, one tensor for each device.
};

}  // namespace convoy::train
