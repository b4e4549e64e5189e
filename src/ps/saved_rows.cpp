#include "ps/saved_rows.h"

#include <algorithm>

namespace convoy::ps {
namespace {

constexpr std::size_t kQueueChunkBytes = std::size_t{2} << 20;  ///< One huge page.
/// Pushes wait while one slice is scanned.
constexpr std::size_t kSliceBytes = std::size_t{256} << 10;
constexpr std::size_t kHeadsAhead = 24;

}  // namespace

float* SavedRows::add_unsaved(Key key) {
  float* row = add(key);
  head_of(row).generation = generation_ ? 1 : 0;
  head_of(row).is_unsaved = 1;
  ++unsaved_;
  return row;
}

bool SavedRows::take(RowHead& head) const {
  const bool is_wanted = !only_unsaved_ || head.is_unsaved != 0;
  head.generation = generation_ ? 1 : 0;
  head.is_unsaved = 0;
  return is_wanted;
}

void SavedRows::before_change(std::span<float* const> rows) {
  std::unique_lock lock(queue_mutex_, std::defer_lock);
  std::size_t newly_unsaved = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + kHeadsAhead < rows.size() && rows[i + kHeadsAhead] != nullptr)
      prefetch_row(rows[i + kHeadsAhead]);
    if (rows[i] == nullptr) continue;
    RowHead& head = head_of(rows[i]);
    if ((head.generation != 0) != generation_ && take(head)) {
      if (!lock) lock.lock();
      enqueue(head);
    }
    newly_unsaved += 1 - head.is_unsaved;
    head.is_unsaved = 1;
  }
  if (newly_unsaved > 0) unsaved_ += newly_unsaved;
}

void SavedRows::enqueue(const RowHead& head) {
  if (queue_.empty() || queue_.back().used == queue_.back().capacity) {
    const std::size_t rows = std::min(kQueueChunkBytes / stride(), size_at_save_);
    const bool is_large = rows < size_at_save_;
    queue_.push_back({map_anonymous(is_large ? kQueueChunkBytes : rows * stride()), rows});
  }
  Chunk& chunk = queue_.back();
  std::memcpy(chunk.memory.get() + chunk.used++ * stride(), &head, stride());
  ++queued_;
}

void SavedRows::retain(const std::function<bool(float*)>& wanted) {
  keep_if([&](float* row) {
    const bool stays = wanted(row);
    if (!stays) unsaved_ -= head_of(row).is_unsaved;
    return stays;
  });
}

std::size_t SavedRows::begin_save(bool only_unsaved) {
  generation_ = !generation_;
  only_unsaved_ = only_unsaved;
  size_at_save_ = size();
  scanned_ = 0;
  const std::size_t unsaved = unsaved_.exchange(0);
  return only_unsaved ? unsaved : size();
}

std::size_t SavedRows::scan(std::byte* out, std::size_t most) {
  const std::size_t end = std::min(scanned_ + 1 + kSliceBytes / stride(), size_at_save_);
  std::size_t count = 0;
  for (; scanned_ < end && count < most; ++scanned_) {
    RowHead& head = head_of(at(scanned_));
    if ((head.generation != 0) != generation_ && take(head))
      std::memcpy(out + count++ * stride(), &head, stride());
  }
  return count;
}

std::size_t SavedRows::dequeue(std::byte* out, std::size_t most) {
  std::unique_lock lock(queue_mutex_);
  if (queue_.empty()) return 0;
  Chunk chunk = std::move(queue_.front());
  queue_.pop_front();
  lock.unlock();
  const std::size_t count = std::min(most, chunk.used);
  chunk.used -= count;
  std::memcpy(out, chunk.memory.get() + chunk.used * stride(), count * stride());
  queued_ -= count;
  if (chunk.used > 0) {
    lock.lock();
    queue_.push_front(std::move(chunk));
  }
  return count;
}

}  // namespace convoy::ps
