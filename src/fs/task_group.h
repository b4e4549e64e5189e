#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <future>
#include <list>

namespace convoy::fs {

/// Runs a few tasks at a time, each on a thread. The first failure is thrown from `start` or
/// `finish`. The destructor cancels the tasks that are left, and waits for them.
class TaskGroup {
 public:
  explicit TaskGroup(std::size_t width) : width_(width) {}
  TaskGroup(const TaskGroup&) = delete;
  TaskGroup& operator=(const TaskGroup&) = delete;
  ~TaskGroup();

  /// Returns when there is room for the next task.
  void start(std::function<void()> task);
  void finish();

 private:
  void wait_for_fewer_than(std::size_t count);

  std::size_t width_;
  std::atomic<bool> cancelled_ = false;
  std::list<std::future<void>> tasks_;
};

/// `check_interrupt`, which also throws in a task that its group has cancelled.
void check_cancelled();

/// While it lives, `check_cancelled` does nothing on this thread, so that a clean-up can finish.
class CleanUpScope {
 public:
  CleanUpScope();
  CleanUpScope(const CleanUpScope&) = delete;
  CleanUpScope& operator=(const CleanUpScope&) = delete;
  ~CleanUpScope();

 private:
  bool was_cleaning_up_;
};

}  // namespace convoy::fs
