#pragma once

#include <functional>
#include <mutex>
#include <shared_mutex>

namespace convoy::ps {

/// Spreads the work of one request over a server's idle threads.
struct Parallel {
  /// Calls `task` for each number below `count`, and returns when all have ended. `floats` is the
  /// size of the whole work, by which it decides how many threads are worth waking. The caller
  /// takes tasks too, so busy threads delay nothing, and calls may be nested.
  void run(std::size_t count, std::size_t floats,
           const std::function<void(std::size_t)>& task) const;

  int threads = 1;
  /// Runs an action on that many other threads.
  std::function<void(int, const std::function<void()>&)> post;
};

/// A shared mutex whose writers go before later readers.
class FairMutex {
 public:
  [[nodiscard]] std::shared_lock<std::shared_mutex> share() {
    const std::scoped_lock gate(gate_);
    return std::shared_lock(mutex_);
  }
  [[nodiscard]] std::unique_lock<std::shared_mutex> own() {
    const std::scoped_lock gate(gate_);
    return std::unique_lock(mutex_);
  }

 private:
  std::mutex gate_;
  std::shared_mutex mutex_;
};

}  // namespace convoy::ps
