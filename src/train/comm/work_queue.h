#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/clock.h"

namespace convoy::train {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Waits for a CPU collective of any backend, which has a deadline of its own. Unlike `wait()`,
/// this can be interrupted, by Ctrl-C or by `check` throwing.
void await(const WorkPtr& work, const std::function<void()>& check = nullptr);

/// Like `await`, but leaves the collective's own error for `wait()` to throw.
void await_completion(const WorkPtr& work, const std::function<void()>& check);

/// Runs a backend's collectives one at a time, in the order of the calls.
class WorkQueue {
 public:
  /// `submit` blocks while this many collectives are queued.
  static constexpr std::size_t kCapacity = 4096;

  WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  ~WorkQueue();

  /// Runs `task` on the queue's thread. If the call is synchronous and the queue is idle, the task
  /// runs on the caller's thread instead, which saves two wake-ups.
  WorkPtr submit(c10d::OpType type, bool async, std::vector<at::Tensor> results,
                 std::function<void()> task);

  /// Runs `task` on the caller's thread if the queue is idle, and returns whether it ran.
  bool run_if_idle(c10::function_ref<void()> task);

  /// Waits up to `patience` for all submitted tasks, and returns whether they have finished.
  bool drain(Duration patience);

 private:
  class Work;
  struct Entry {
    c10::intrusive_ptr<Work> work;
    std::function<void()> task;
  };

  /// Waits for an entry and runs it. False once the queue is closing and empty.
  bool run_next();
  void release();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable runnable_;
  std::deque<Entry> entries_;
  bool busy_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace convoy::train
