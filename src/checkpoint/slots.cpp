#include "checkpoint/slots.h"

#include <algorithm>

namespace convoy::checkpoint {
namespace {

/// Room to spare, so that a state that grows by a few values needs no new pages.
std::uint64_t with_margin(std::uint64_t bytes) {
  return bytes + std::min<std::uint64_t>(bytes / 8, 1 << 20);
}

}  // namespace

std::size_t Slots::count_for(std::uint64_t bytes) {
  if (bytes > judged_bytes_) {
    judged_bytes_ = with_margin(bytes);
    const std::uint64_t room =
        limit_ ? *limit_ : (available_memory() / neighbours_ + asked_[0] + asked_[1]) / 2;
    count_ = std::min<std::uint64_t>(room / judged_bytes_, snapshots_.size());
  }
  return count_;
}

void Slots::warm(std::size_t slot, std::uint64_t bytes) {
  if (bytes <= asked_.at(slot) || slot >= count_for(bytes)) return;
  asked_.at(slot) = judged_bytes_;
  // One after the other, so that the first is ready as soon as can be.
  warming_.at(slot) = std::async(std::launch::async,
                                 [this, slot, room = judged_bytes_, earlier = warming_]() mutable {
                                   for (auto& task : earlier) {
                                     if (task.valid()) std::exchange(task, {}).wait();
                                   }
                                   snapshots_.at(slot).reserve(room);
                                 });
}

bool Slots::is_warm(std::size_t slot, std::uint64_t bytes) {
  const std::shared_future<void>& task = warming_.at(slot);
  if (task.valid() && task.wait_for(0s) != std::future_status::ready) return false;
  if (bytes <= at(slot).capacity()) return true;
  if (bytes <= asked_.at(slot)) count_ = std::min(count_, slot);  // The system has refused.
  return false;
}

Snapshot* Slots::take(std::size_t slot, std::uint64_t bytes) {
  Snapshot& snapshot = at(slot);
  if (bytes <= snapshot.capacity()) return &snapshot;
  asked_.at(slot) = judged_bytes_;
  if (snapshot.reserve(judged_bytes_)) return &snapshot;
  snapshot.release();
  count_ = std::min(count_, slot);
  return nullptr;
}

Snapshot& Slots::at(std::size_t slot) {
  if (warming_.at(slot).valid()) std::exchange(warming_.at(slot), {}).wait();
  return snapshots_.at(slot);
}

}  // namespace convoy::checkpoint
