#include "ps/trainer_progress.h"

namespace convoy::ps {

void TrainerProgress::begin_repeats() {
  is_repeating_ = true;
  repeated_.reset();
}

bool TrainerProgress::begin_epoch(std::int64_t loop, std::int64_t epoch) {
  const std::pair own(loop, epoch);
  if (is_repeating_) {
    if (own == epoch_) repeated_ = epoch_start_;
    return own <= epoch_;
  }
  epoch_ = own;
  epoch_start_ = reached_;
  return true;
}

bool TrainerProgress::count_change() {
  is_repeating_ = is_repeating_ && (!repeated_ || *repeated_ < reached_);
  if (!is_repeating_) ++reached_.changes;
  if (is_repeating_ && repeated_) ++repeated_->changes;
  return is_repeating_;
}

bool TrainerProgress::arrive_at_barrier() {
  is_repeating_ = is_repeating_ && (!repeated_ || repeated_->barriers < reached_.barriers);
  if (is_repeating_ && repeated_) repeated_ = repeated_->after_barrier();
  return is_repeating_;
}

}  // namespace convoy::ps
