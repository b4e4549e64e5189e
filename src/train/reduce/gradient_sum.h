#pragma once

#include <unordered_set>

#include "train/compat/bucket_allocator.h"
#include "train/compat/tensors.h"
#include "train/reduce/sum_buffers.h"

namespace convoy::train {

/// Adds up the gradients of a step's shards along the fixed tree. It belongs to one generation.
class GradientSum {
 public:
  /// All ranks construct it together, with the parameters that need a gradient.
  GradientSum(Communicator& ranks, std::int64_t shards, std::vector<at::Tensor> parameters);

  /// Whether this object was built for these parameters, with their present shapes, types and
  /// devices.
  [[nodiscard]] bool fits(const std::vector<at::Tensor>& parameters) const;
  [[nodiscard]] bool contains(const at::Tensor& parameter) const {
    return members_.contains(identity_of(parameter));
  }

  void begin_step();
  /// Takes the parameters' gradients as those of the next shard, and clears them.
  void add_shard(std::int64_t shard);

  /// A bit for each parameter: whether a shard here has given it a gradient.
  [[nodiscard]] const std::string& used() const { return used_; }

  /// Sums over all workers, and sets the gradient of each parameter whose bit is set in `used`. The
  /// other parameters get no gradient, since zeros would move them under momentum or weight decay.
  void finish(const std::string& used);

 private:
  struct Entry {
    at::Tensor parameter;
    std::vector<at::Tensor> views;  ///< By slot.
    std::unique_ptr<BucketReservation> reservation;
  };

  std::int64_t shards_;
  std::vector<SumMove> moves_;
  std::vector<std::unique_ptr<SumBuffers>> buffers_;  ///< One for each type and device.
  std::vector<Entry> entries_;
  std::unordered_set<const void*> members_;
  SpanStack stack_;
  std::string used_;
};

}  // namespace convoy::train
