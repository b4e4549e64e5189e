#include "train/comm/work_queue.h"

#include <c10/core/InferenceMode.h>

#include <future>

#include "base/error.h"
#include "base/interrupt.h"
#include "telemetry/time_accounting.h"

namespace convoy::train {
namespace {

std::exception_ptr attempt(c10::function_ref<void()> task) {
  try {
    // Lets a task write to tensors that need gradients, and to inference tensors.
    const c10::InferenceMode no_autograd;
    task();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

class WorkQueue::Work : public c10d::Work {
 public:
  Work(c10d::OpType type, std::vector<at::Tensor> results)
      : c10d::Work(-1, type), results_(std::move(results)) {}

  void complete(const std::exception_ptr& error) {
    std::unique_lock lock(mutex_);
    completed_ = true;
    exception_ = error;
    const auto future = future_;
    lock.unlock();
    cv_.notify_all();
    if (future) settle(*future);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const telemetry::CommunicationScope waiting;
    std::unique_lock lock(mutex_);
    const TimePoint start = completed_ ? TimePoint() : Clock::now();
    while (!completed_ && !cv_.wait_for(lock, kWaitSlice, [&] { return completed_; })) {
      if (timeout > kNoTimeout && Clock::now() - start > timeout) {
        fail(ErrorKind::kTimeout, c10d::opTypeToString(opType_), " did not end within ",
             seconds_text(timeout));
      }
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
    if (exception_) std::rethrow_exception(exception_);
    lock.unlock();
    synchronize();
    return true;
  }

  std::vector<at::Tensor> result() override { return results_; }

  /// Made on demand: most callers only wait.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::scoped_lock lock(mutex_);
    if (!future_) {
      future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
      if (completed_) settle(*future_);
    }
    return future_;
  }

 private:
  void settle(c10::ivalue::Future& future) {
    if (exception_) {
      future.setError(exception_);
    } else {
      future.markCompleted(c10::IValue(results_));
    }
  }

  std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

void await_completion(const WorkPtr& work, const std::function<void()>& check) {
  if (!work->isCompleted()) {
    const telemetry::CommunicationScope waiting;
    const auto ended = std::make_shared<std::promise<void>>();
    const auto has_ended = ended->get_future();
    work->getFuture()->addCallback([ended](c10::ivalue::Future&) { ended->set_value(); });
    while (has_ended.wait_for(kWaitSlice) != std::future_status::ready) {
      check_interrupt();
      if (check) check();
    }
  }
}

void await(const WorkPtr& work, const std::function<void()>& check) {
  await_completion(work, check);
  work->wait();
}

WorkQueue::WorkQueue()
    : thread_([this] {
        while (run_next()) continue;
      }) {}

WorkQueue::~WorkQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  runnable_.notify_one();
  thread_.join();
}

WorkPtr WorkQueue::submit(c10d::OpType type, bool async, std::vector<at::Tensor> results,
                          std::function<void()> task) {
  auto work = c10::make_intrusive<Work>(type, std::move(results));
  if (!async && run_if_idle(task)) {
    work->complete(nullptr);
    return work;
  }
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWaitSlice, [&] { return entries_.size() < kCapacity; })) {
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  entries_.push_back({work, std::move(task)});
  lock.unlock();
  runnable_.notify_one();
  // A callback that calls a collective may wait for it, and then nobody else would run it.
  if (std::this_thread::get_id() == thread_.get_id()) {
    while (!work->isCompleted()) run_next();
  }
  return work;
}

bool WorkQueue::run_if_idle(c10::function_ref<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    if (busy_ || !entries_.empty()) return false;
    busy_ = true;
  }
  const telemetry::CommunicationScope waiting;
  const std::exception_ptr error = attempt(task);
  release();
  if (error) std::rethrow_exception(error);
  return true;
}

bool WorkQueue::drain(Duration patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return !busy_ && entries_.empty(); });
}

void WorkQueue::release() {
  const std::scoped_lock lock(mutex_);
  busy_ = false;
  changed_.notify_all();
  if (!entries_.empty()) runnable_.notify_one();
}

bool WorkQueue::run_next() {
  std::unique_lock lock(mutex_);
  runnable_.wait(lock, [&] { return entries_.empty() ? closing_ : !busy_; });
  if (entries_.empty()) return false;
  Entry entry = std::move(entries_.front());
  entries_.pop_front();
  busy_ = true;
  lock.unlock();

  const std::exception_ptr error = attempt(entry.task);
  entry.task = nullptr;
  // Released first, since a callback of the work may itself call a collective.
  release();
  entry.work->complete(error);
  return true;
}

}  // namespace convoy::train
