#include "checkpoint/writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::checkpoint {

std::string first_and_count(const std::vector<std::string>& names) {
  return concat('\'', names[0], '\'',
                names.size() > 1 ? " and " + counted(std::ssize(names) - 1, "more tensor") : "");
}

Writer::Writer(Directory directory, const SaverOptions& options, std::shared_ptr<Peers> peers,
               DirectoryClaim* claim)
    : directory_(std::move(directory)),
      options_(options),
      peers_(std::move(peers)),
      claim_(claim),
      thread_([this] { write_in_turn(); }) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
Writer::~Writer() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
  try {
    rethrow_failure();
  } catch (const std::exception& error) {
    options_.notes(error.what());
  }
}

void Writer::submit(std::unique_ptr<Task> task) {
  {
    const std::scoped_lock lock(mutex_);
    waiting_ = std::move(task);
  }
  changed_.notify_all();
}

void Writer::wait_for(std::int64_t sequence) {
  std::unique_lock lock(mutex_);
  wait_until(lock, [&] { return finished_ >= sequence; });
}

bool Writer::is_over(std::int64_t sequence) {
  const std::scoped_lock lock(mutex_);
  return finished_ >= sequence;
}

bool Writer::uses(std::size_t slot) {
  const std::scoped_lock lock(mutex_);
  return slot_in_use_ == slot || (waiting_ && waiting_->slot == slot);
}

std::size_t Writer::free_a_slot(std::size_t count, std::size_t preferred) {
  std::unique_lock lock(mutex_);
  if (count == 1) wait_until(lock, [&] { return !is_writing_; });
  // Spare the snapshot that is being stored, or else the one that is next, so that it stays intact
  // if this process dies during the copy.
  const auto spared = is_writing_ || !waiting_ ? slot_in_use_ : waiting_->slot;
  const std::size_t slot = count == 1 ? 0 : spared ? 1 - *spared : preferred;
  if (waiting_ && waiting_->slot == slot) waiting_.reset();
  return slot;
}

bool Writer::has_failed() {
  const std::scoped_lock lock(mutex_);
  return failure_ != nullptr;
}

void Writer::rethrow_failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

/// It has no deadline, since the storage operations and the threads' communicator have their own.
void Writer::wait_until(std::unique_lock<std::mutex>& lock,
                        const std::function<bool()>& condition) {
  while (!changed_.wait_for(lock, kWaitSlice, condition)) {
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
}

void Writer::write_in_turn() {
  std::int64_t wanted = 0;
  std::unique_lock lock(mutex_);
  while (true) {
    const auto has_task = [&] { return waiting_ && waiting_->label.id.sequence >= wanted; };
    changed_.wait(lock, [&] { return closing_ || has_task(); });
    if (!has_task()) return;
    std::unique_ptr<Task> task = std::move(waiting_);
    const std::int64_t sequence = task->label.id.sequence;
    is_writing_ = true;
    slot_in_use_ = task->slot;
    lock.unlock();

    std::exception_ptr failure;
    try {
      std::int64_t lowest = sequence;
      for (const std::string& text : peers_->gather(concat(sequence))) {
        wanted = std::max(wanted, parse_integer(text).value_or(0));
        lowest = std::min(lowest, parse_integer(text).value_or(0));
      }
      if (lowest == wanted) {
        store(*task);
        task.reset();
      }
    } catch (...) {
      failure = std::current_exception();
      task.reset();
    }

    lock.lock();
    // If the ranks offered different saves, those that are behind wait for their own save with the
    // highest sequence number.
    if (task && !waiting_ && sequence == wanted)
      waiting_ = std::move(task);
    else if (!task)
      finished_ = sequence;
    if (failure && !failure_) failure_ = failure;
    is_writing_ = false;
    slot_in_use_.reset();
    changed_.notify_all();
  }
}

void Writer::store(Task& task) {
  const TimePoint start = Clock::now();
  const std::vector<std::string> claims = peers_->together([&]() -> std::string {
    if (task.is_dropped) return "";
    if (task.failure) std::rethrow_exception(task.failure);
    if (!task.source)
      fail(ErrorKind::kSystem, "the state of step ", task.label.id.step, " could not be copied");
    return concat(claim_ != nullptr ? claim_->ensure() : task.label.id.claim);
  });
  if (std::ranges::count(claims, "") > 0) {
    has_dropped_ = true;
    return;
  }
  task.label.id.claim = parse_integer(claims[0]).value_or(0);
  const NewPart part{task.layout->header, *task.source, task.snapshot != nullptr, deduplicator_};
  const std::optional<Retention> retention =
      options_.is_independent
          ? store_independently(directory_, task.label, part, damaged_, options_.notes)
          : store_together(*peers_, directory_, task.label, part, damaged_, options_.notes);
  if (!retention) return;
  committed_ = task.label.id.sequence;
  if (task.outside.after_commit) task.outside.after_commit();
  if (part.is_in_memory) task.snapshot->mark_stored();
  warn_of_non_finite(task, *retention);
  options_.on_stored(task.label, Clock::now() - start);
}

/// Buffers and scalars that were never finite are masks and best losses, and need no warning.
void Writer::warn_of_non_finite(const Task& task, const Retention& retention) {
  if (retention.not_finite.empty()) return;
  std::vector<std::string> names;
  std::optional<Id> last_good;
  for (const TensorInfo& tensor : *task.tensors) {
    const auto found = retention.not_finite.find(lasting_name(tensor.name));
    if (found == retention.not_finite.end() || is_further_box(tensor.name)) continue;
    const std::optional<Id> finite_in = found->second;
    if (finite_in || (tensor.sharing != Sharing::kBuffer && !tensor.whole.empty()))
      names.push_back(found->first);
    if (finite_in) last_good = std::min(last_good.value_or(*finite_in), *finite_in);
  }
  if (names.empty() || (!last_good && std::exchange(told_of_non_finite_, true))) return;
  options_.notes(concat("warning: the checkpoint of step ", task.label.id.step,
                        " has a NaN or an infinity in ", first_and_count(names), ". ",
                        last_good ? last_good->name() + " is the last without, and stays"
                                  : "No earlier one is without"));
}

}  // namespace convoy::checkpoint
