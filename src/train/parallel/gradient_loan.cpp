#include "train/parallel/gradient_loan.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "train/parallel/autograd_hooks.h"

namespace convoy::train {
namespace {

struct Offer {
  at::Tensor parameter;
  at::Tensor memory;
  std::int64_t turn = 0;
  bool is_open = true;
};

class Lender : public c10::Allocator {
 public:
  /// Never destroyed: tensors may be freed until the process ends.
  static Lender& instance() {
    static auto* const lender = new Lender();
    return *lender;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes >= GradientLoan::kSmallestBytes && inside_backward()) {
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
    Offer& offer = offers_[memory.nbytes()][memory.data_ptr()];
    offer = {std::move(parameter), std::move(memory), ++turns_};
  }

  /// The offer is returned, to be destroyed outside the lock: that may free tensors.
  Offer remove(std::size_t bytes, void* address) {
    const std::scoped_lock lock(mutex_);
    return std::move(offers_[bytes].extract(address).mapped());
  }

  void move_to_back(std::size_t bytes, void* address) {
    const std::scoped_lock lock(mutex_);
    offers_[bytes][address].turn = ++turns_;
  }

  void set_open(std::size_t bytes, void* address, bool is_open) {
    const std::scoped_lock lock(mutex_);
    offers_[bytes][address].is_open = is_open;
  }

 private:
  Lender() : underlying_(c10::GetCPUAllocator()) {
    // It steps in front of the default allocator only. One that a program has chosen stays.
    if (underlying_ == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(this);
    ::pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().mutex_.unlock(); });
  }

  void* lend(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto same_size = offers_.find(bytes);
    if (same_size == offers_.end()) return nullptr;
    const Offer* best = nullptr;
    for (const auto& [address, offer] : same_size->second) {
      if (!offer.is_open || lent_.contains(address) || offer.parameter.grad().defined()) continue;
      if (best == nullptr || offer.turn < best->turn) best = &offer;
    }
    if (best == nullptr) return nullptr;
    return lent_.emplace(best->memory.data_ptr(), best->memory).first->first;
  }

  /// Raw allocations all come back here, so it also sees the underlying allocator's.
  static void release(void* address) {
    Lender& self = instance();
    std::unique_lock lock(self.mutex_);
    const auto returned = self.lent_.extract(address);
    lock.unlock();
    if (!returned) self.underlying_->raw_deallocate(address);
  }

  c10::Allocator* underlying_;
  std::mutex mutex_;
  std::map<std::size_t, std::map<void*, Offer>> offers_;  ///< By size and address.
  std::map<void*, at::Tensor> lent_;
  std::int64_t turns_ = 0;
};

}  // namespace

GradientLoan::GradientLoan(at::Tensor parameter, at::Tensor memory)
    : bytes_(memory.nbytes()), address_(memory.data_ptr()) {
  Lender::instance().add(std::move(parameter), std::move(memory));
}

GradientLoan::~GradientLoan() { Lender::instance().remove(bytes_, address_); }

void GradientLoan::set_open(bool is_open) {
  Lender::instance().set_open(bytes_, address_, is_open);
}

void GradientLoan::note_arrival() { Lender::instance().move_to_back(bytes_, address_); }

}  // namespace convoy::train
