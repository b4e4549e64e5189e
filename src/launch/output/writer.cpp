#include "launch/output/writer.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace convoy::launch {
namespace {

constexpr std::size_t kReserve = std::size_t{1} << 20;
constexpr std::size_t kEntryOverhead = 128;  // So that many tiny entries also fill the queue.
constexpr Duration kMostPatience = 1s;
constexpr Duration kStuckAfter = 10s;
constexpr Duration kLongestDrain = 30s;

}  // namespace

struct Writer::Queue {
  std::mutex mutex;
  std::condition_variable filled;
  std::condition_variable drained;
  std::deque<std::pair<std::shared_ptr<Target>, std::string>> entries;
  std::size_t bytes = 0;
  bool closing = false;
};

Writer::Writer(double waiting_share)
    : queue_(std::make_shared<Queue>()),
      waiting_share_(waiting_share),
      patience_(kMostPatience),
      patience_as_of_(Clock::now()),
      thread_([queue = queue_] { serve(*queue); }) {}

std::size_t Writer::close() {
  std::unique_lock lock(queue_->mutex);
  const TimePoint deadline = Clock::now() + kLongestDrain;
  bool moving = !std::exchange(queue_->closing, true);
  queue_->filled.notify_one();
  while (moving && queue_->bytes > 0 && Clock::now() < deadline) {
    moving = queue_->drained.wait_for(
        lock, kStuckAfter, [&, before = queue_->bytes] { return queue_->bytes < before; });
  }
  return queue_->bytes;
}

Writer::~Writer() {
  const bool stuck = close() > 0;
  if (stuck) {
    thread_.detach();  // Nothing interrupts a write to a hung disk. The thread owns its queue.
  } else {
    thread_.join();
  }
}

bool Writer::write(const std::shared_ptr<Target>& target, std::string bytes, bool urgent) {
  if (bytes.empty()) return true;
  const std::size_t cost = bytes.size() + kEntryOverhead;
  std::unique_lock lock(queue_->mutex);
  const auto fits = [&] { return queue_->bytes + cost <= kCapacity + (urgent ? kReserve : 0); };
  if (!fits()) {
    const TimePoint start = Clock::now();
    const auto earned =
        std::chrono::duration_cast<Duration>((start - patience_as_of_) * waiting_share_);
    patience_ = std::min(kMostPatience, patience_ + earned);
    const bool got_room = patience_ > 1ms && queue_->drained.wait_for(lock, patience_, fits);
    patience_as_of_ = start;
    patience_ -= Clock::now() - start;
    if (!got_room) return false;
  }
  queue_->bytes += cost;
  queue_->entries.emplace_back(target, std::move(bytes));
  lock.unlock();
  queue_->filled.notify_one();
  return true;
}

void Writer::serve(Queue& queue) {
  std::unique_lock lock(queue.mutex);
  while (true) {
    queue.filled.wait(lock, [&] { return queue.closing || !queue.entries.empty(); });
    if (queue.entries.empty()) return;
    const auto [target, bytes] = std::move(queue.entries.front());
    queue.entries.pop_front();
    lock.unlock();
    if (!write_all(target->fd.get(), bytes)) target->error = errno;
    lock.lock();
    queue.bytes -= bytes.size() + kEntryOverhead;
    queue.drained.notify_one();
  }
}

}  // namespace convoy::launch
