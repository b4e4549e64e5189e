#include "train/compat/bucket_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "base/environment.h"
#include "train/compat/autograd_hooks.h"

namespace convoy::train {
namespace {

struct Reservation {
  at::Tensor parameter;
  at::Tensor memory;
  std::int64_t turn = 0;
  bool is_open = true;
};

class BucketAllocator : public c10::Allocator {
 public:
  /// Never destroyed: tensors may be freed until the process ends.
  static BucketAllocator& instance() {
    static auto* const allocator = new BucketAllocator();
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes >= BucketReservation::kSmallestBytes && inside_backward()) {
      if (void* address = lend(bytes)) return {address, address, release, c10::kCPU};
    }
    return underlying_->allocate(bytes);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void add(at::Tensor parameter, at::Tensor memory) {
    const std::scoped_lock lock(mutex_);
    Reservation& reservation = reservations_[memory.nbytes()][memory.data_ptr()];
    reservation = {std::move(parameter), std::move(memory), ++turns_};
  }

  /// Returns the reservation, so that it is destroyed outside the lock: that may free tensors.
  Reservation remove(std::size_t bytes, void* address) {
    const std::scoped_lock lock(mutex_);
    return std::move(reservations_[bytes].extract(address).mapped());
  }

  void move_to_back(std::size_t bytes, void* address) {
    const std::scoped_lock lock(mutex_);
    reservations_[bytes][address].turn = ++turns_;
  }

  void set_open(std::size_t bytes, void* address, bool is_open) {
    const std::scoped_lock lock(mutex_);
    reservations_[bytes][address].is_open = is_open;
  }

 private:
  BucketAllocator() : underlying_(c10::GetCPUAllocator()) {
    // It replaces only the default allocator, never one that the program has installed.
    const bool is_wanted = lookup(current_environment(), "CONVOY_BUCKET_ALLOCATOR") != "0";
    if (is_wanted && underlying_ == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(this);
    ::pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().mutex_.unlock(); });
  }

  void* lend(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto same_size = reservations_.find(bytes);
    if (same_size == reservations_.end()) return nullptr;
    const Reservation* best = nullptr;
    for (const auto& [address, reservation] : same_size->second) {
      if (!reservation.is_open || lent_.contains(address) || reservation.parameter.grad().defined())
        continue;
      if (best == nullptr || reservation.turn < best->turn) best = &reservation;
    }
    if (best == nullptr) return nullptr;
    return lent_.emplace(best->memory.data_ptr(), best->memory).first->first;
  }

  /// Raw allocations all come back here, so it also sees the underlying allocator's.
  static void release(void* address) {
    BucketAllocator& self = instance();
    std::unique_lock lock(self.mutex_);
    const auto returned = self.lent_.extract(address);
    lock.unlock();
    if (!returned) self.underlying_->raw_deallocate(address);
  }

  c10::Allocator* underlying_;
  std::mutex mutex_;
  std::map<std::size_t, std::map<void*, Reservation>> reservations_;  ///< By size and address.
  std::map<void*, at::Tensor> lent_;
  std::int64_t turns_ = 0;
};

}  // namespace

BucketReservation::BucketReservation(at::Tensor parameter, at::Tensor memory)
    : bytes_(memory.nbytes()), address_(memory.data_ptr()) {
  BucketAllocator::instance().add(std::move(parameter), std::move(memory));
}

BucketReservation::~BucketReservation() { BucketAllocator::instance().remove(bytes_, address_); }

void BucketReservation::set_open(bool is_open) {
  BucketAllocator::instance().set_open(bytes_, address_, is_open);
}

void BucketReservation::note_arrival() {
  BucketAllocator::instance().move_to_back(bytes_, address_);
}

}  // namespace convoy::train
