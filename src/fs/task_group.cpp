#include "fs/task_group.h"

#include <utility>

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::fs {
namespace {
thread_local const std::atomic<bool>* own_cancellation = nullptr;
thread_local bool is_cleaning_up = false;
}  // namespace

TaskGroup::~TaskGroup() {
  cancelled_ = true;
  tasks_.clear();  // The future of an asynchronous task joins its thread.
}

void TaskGroup::start(std::function<void()> task) {
  tasks_.push_back(std::async(std::launch::async, [this, task = std::move(task)] {
    own_cancellation = &cancelled_;
    task();
  }));
  wait_for_fewer_than(width_);
}

void TaskGroup::finish() { wait_for_fewer_than(1); }

void TaskGroup::wait_for_fewer_than(std::size_t count) {
  while (true) {
    check_cancelled();
    for (auto task = tasks_.begin(); task != tasks_.end();) {
      if (task->wait_for(0s) == std::future_status::ready) {
        task->get();
        task = tasks_.erase(task);
      } else {
        ++task;
      }
    }
    if (tasks_.size() < count) return;
    tasks_.front().wait_for(kWaitSlice);
  }
}

void check_cancelled() {
  if (is_cleaning_up) return;
  check_interrupt();
  if (own_cancellation != nullptr && *own_cancellation) {
    fail(ErrorKind::kSystem, "the transfer was cancelled");
  }
}

CleanUpScope::CleanUpScope() : was_cleaning_up_(std::exchange(is_cleaning_up, true)) {}
CleanUpScope::~CleanUpScope() { is_cleaning_up = was_cleaning_up_; }

}  // namespace convoy::fs
