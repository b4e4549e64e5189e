#pragma once

#include <unordered_map>

#include "train/comm/communicator.h"
#include "train/compat/tensors.h"
#include "train/reduce/gradient_sum.h"

namespace convoy::train {

/// The sum for workers that each hold the whole model. A worker has consecutive shards, and keeps
/// their partial sums in *slots*: flat tensors with room for all gradients of one type and device.
class ReplicaSum : public GradientSum {
 public:
  /// All ranks call it together, with the parameters that need a gradient. The result must not
  /// outlive the communicator.
  static std::unique_ptr<ReplicaSum> make(Communicator& ranks, std::int64_t shards,
                                          const Tensors& parameters);

  /// Whether this object was built for these parameters, with their present shapes, types and
  /// devices.
  [[nodiscard]] bool fits(const Tensors& parameters) const;
  [[nodiscard]] bool contains(const at::Tensor& parameter) const {
    return index_of(parameter).has_value();
  }
  /// Before this object is replaced in the middle of a step: ends what the other ranks have begun.
  virtual void retire() {}

  void begin_step(const Dealing& dealing) override;

 protected:
  /// The gradients of one type and device.
  struct Lane {
    at::TensorOptions options;
    std::int64_t count = 0;
    Tensors slots;
  };
  struct Entry {
    at::Tensor parameter;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    std::size_t lane = 0;
    std::int64_t offset = 0;
    Tensors views;  ///< By slot.

    [[nodiscard]] at::Tensor view_in(const at::Tensor& flat) const {
      return flat.as_strided(sizes, strides, offset);
    }
  };

  ReplicaSum(std::int64_t shards, const Tensors& parameters);

  static constexpr std::int64_t kAlignElements = 32;
  static std::int64_t room_for(const at::Tensor& parameter) {
    return parameter.numel() / kAlignElements * kAlignElements + kAlignElements;
  }

  /// The parameter's index in `entries_`, if it is there.
  [[nodiscard]] std::optional<std::size_t> index_of(const at::Tensor& parameter) const;
  /// `make_slot` gets the index of a lane, and returns zeros.
  void add_slot(const std::function<at::Tensor(std::size_t)>& make_slot);
  /// Clears the parameters' gradients, and returns them.
  Tensors take_gradients();
  /// Adds one shard's gradients to the slots. There must be a slot for the result.
  void push(std::int64_t shard, const Tensors& gradients);

  std::int64_t shards_;
  std::vector<Lane> lanes_;
  std::vector<Entry> entries_;
  SpanStack stack_;

 private:
  std::unordered_map<const void*, std::size_t> indices_;  ///< By the parameter's identity.
};

}  // namespace convoy::train
