#include "ps/parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

namespace convoy::ps {
namespace {

/// Less work than this is over before another thread has woken.
constexpr std::size_t kFloatsForAThread = std::size_t{128} << 10;

struct SharedTasks {
  /// A helper may come after all tasks have ended, and then must not touch `task`.
  void work() {
    for (std::size_t number = next++; number < count; number = next++) {
      try {
        (*task)(number);
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
      ++ended;
    }
  }

  std::size_t count = 0;
  const std::function<void(std::size_t)>* task = nullptr;
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> ended = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
};

}  // namespace

void Parallel::run(std::size_t count, std::size_t floats,
                   const std::function<void(std::size_t)>& task) const {
  const auto width =
      std::min({count, floats / kFloatsForAThread, static_cast<std::size_t>(threads)});
  if (width < 2) {
    for (std::size_t number = 0; number < count; ++number) task(number);
    return;
  }
  const auto tasks = std::make_shared<SharedTasks>();
  tasks->count = count;
  tasks->task = &task;
  post(static_cast<int>(width) - 1, [tasks] { tasks->work(); });
  tasks->work();
  while (tasks->ended < count) std::this_thread::yield();
  if (tasks->failure) std::rethrow_exception(tasks->failure);
}

}  // namespace convoy::ps
