#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace convoy::train {

/// Offers a piece of shared memory to the operation that computes a parameter's gradient, so that
/// the gradient is written directly into its bucket. Copying it there would cost twice as much as
/// reducing it.
///
/// Autograd cannot be told where to put an output, so this class wraps torch's CPU allocator: while
/// the parameter has no gradient, an allocation of exactly its size during backward gets the
/// memory. A wrong guess is harmless. The tensor that got the memory owns it until that tensor is
/// freed, and the real gradient is allocated elsewhere and copied as usual.
class BucketReservation {
 public:
  /// Smaller gradients are copied while they are still in the cache.
  static constexpr std::size_t kSmallestBytes = std::size_t{1} << 20;

  /// `memory` has the parameter's size in bytes, and is kept for as long as it is borrowed.
  BucketReservation(at::Tensor parameter, at::Tensor memory);
  BucketReservation(const BucketReservation&) = delete;
  BucketReservation& operator=(const BucketReservation&) = delete;
  ~BucketReservation();

  /// Notes that the gradient has arrived. Among parameters of one size, the memory of the one that
  /// arrived earliest in the last pass is offered first.
  void note_arrival();

  /// While it is closed, the memory is not offered.
  void set_open(bool is_open);

 private:
  std::size_t bytes_;
  void* address_;
};

}  // namespace convoy::train
