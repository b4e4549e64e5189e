#pragma once

#include <convoy/data_parallel_options.h>

#include <vector>

#include "train/compat/bucket_allocator.h"
#include "train/reduce/exchange.h"
#include "train/reduce/replica.h"

namespace convoy::train {

/// Flat tensors that hold the dense gradients, and their reduction in one fixed order.
class Buckets {
 public:
  /// Every rank must construct this, from the same parameters. Each parameter gets a *place*, which
  /// is a view into a bucket, unless its gradient is sparse.
  Buckets(Exchange& exchange, const std::vector<NamedTensor>& parameters,
          const DataParallelOptions& options);

  /// False once the parameter's gradient has another type, device or layout than its place.
  [[nodiscard]] bool fits(std::size_t index, const at::Tensor& parameter) const;

  /// Starts a pass, forgetting which gradients were `put`. All ranks must pass the same
  /// `wire_type`, the type in which the gradients are sent.
  void begin(std::optional<at::ScalarType> wire_type);

  /// Copies the parameter's gradient into its place, and makes the gradient a view of that place.
  /// If the parameter has no gradient, the place is zeroed.
  void put(std::size_t index, const at::Tensor& parameter);

  /// Starts to reduce the full buckets in order, and stops at the first bucket that is not full.
  void start_full_buckets(bool async);

  /// Reduces what is left, and waits for all.
  void finish();

  [[nodiscard]] const at::Tensor& view(std::size_t index) const { return places_[index].view; }

  /// The place's memory as a tensor of its own, fit to be a gradient: autograd does not take it for
  /// a view, which `zero_grad` could not detach, and assigning its `.data` does not move the place.
  [[nodiscard]] at::Tensor alias(std::size_t index) const { return view(index).variable_data(); }

 private:
  struct Place {
    at::Tensor view;
    std::size_t bucket = 0;
  };
  struct Bucket {
    at::Tensor flat;
    std::size_t members = 0;
    std::size_t missing = 0;
    WorkPtr work;
    at::Tensor wire;  ///< Where the reduction takes place, if it is in another type.

    // A large gradient has its own bucket, and a second buffer that autograd may write it into.
    at::Tensor reserved;
    std::unique_ptr<BucketReservation> reservation;
    bool in_lent = false;

    [[nodiscard]] const at::Tensor& gradients() const { return in_lent ? reserved : flat; }
  };

  Exchange* exchange_;
  std::vector<Place> places_;
  std::vector<Bucket> buckets_;
  std::size_t started_ = 0;
};

/// Calls `action` on flat buckets of the tensors, and copies the results back. All ranks get the
/// same buckets from the same shapes.
void in_buckets(const std::vector<at::Tensor>& tensors,
                const std::function<void(const at::Tensor&)>& action);

}  // namespace convoy::train
