#include "checkpoint/saver.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::checkpoint {
namespace {

constexpr std::uint64_t kLabelAllowance = std::uint64_t{256} << 10;

/// Keeps a closed saver's snapshot in place of the one before, so that a process has at most one.
void retire(std::optional<Snapshot> snapshot) {
  static std::mutex mutex;
  static auto& retired = *new std::optional<Snapshot>;  // Savers may close after statics are gone.
  const std::scoped_lock lock(mutex);
  if (retired) retired->release();
  retired = std::move(snapshot);
}

/// "'a'", or "'a' and 2 more tensors".
std::string first_and_count(const std::vector<std::string>& names) {
  return concat('\'', names[0], '\'',
                names.size() > 1 ? " and " + counted(std::ssize(names) - 1, "more tensor") : "");
}

/// A manifest is written later and on another thread, too late to refuse the state at its save.
void check_fits_manifest(const Values& values) {
  if (const std::size_t bytes = values.state.size() + values.own.size();
      bytes > kMaxManifestBytes) {
    fail_invalid("cannot save: the state's plain values take ", size_text(bytes),
                 ", and the limit is ", size_text(kMaxManifestBytes),
                 ". Keep long lists of numbers in tensors");
  }
}

}  // namespace

Saver::Saver(Directory directory, SaverOptions options, std::shared_ptr<Peers> callers,
             std::shared_ptr<Peers> writers)
    : directory_(std::move(directory)),
      options_(std::move(options)),
      callers_(std::move(callers)),
      writers_(std::move(writers)),
      slots_(options_.memory_limit, options_.neighbours) {
  retire(std::nullopt);
  const auto numbers = callers_->together([&] {
    if (callers_->rank() != 0) return std::string();
    claim_.emplace(directory_, Holder::self(options_.run, options_.generation), options_.notes);
    return concat(claim_->number());
  });
  last_.claim = parse_integer(numbers[0]).value_or(0);
  writer_ = std::thread([this] { write_in_turn(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
Saver::~Saver() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  writer_.join();
  try {
    rethrow_failure();
  } catch (const std::exception& error) {
    options_.notes(error.what());
  }
  // The launcher holds the descriptors until the job ends. It needs the snapshots that are not
  // stored, and also the last stored one: a failure may be closing this Saver, and the ranks then
  // resume from memory.
  if (!slots_.at(0).is_stored() && !slots_.at(1).is_stored()) return;
  for (const std::size_t slot : {0, 1}) {
    Snapshot& snapshot = slots_.at(slot);
    if (snapshot.is_stored() && slot == last_stored_slot_ && !options_.run.empty())
      retire(std::move(snapshot));
    else if (snapshot.is_stored() || !snapshot.image())
      snapshot.release();
  }
}

void Saver::follow_layout(const std::vector<TensorInfo>& tensors) {
  if (layout_ && tensors == *tensors_) return;
  layout_ = std::make_shared<Layout>(plan_layout(tensors, callers_->rank(), callers_->size()));
  tensors_ = std::make_shared<std::vector<TensorInfo>>(tensors);
}

void Saver::prepare(const std::vector<TensorInfo>& tensors, std::uint64_t more) {
  follow_layout(tensors);
  const std::uint64_t bytes =
      layout_->header.file_size() + more / callers_->size() + kLabelAllowance;
  const std::scoped_lock lock(mutex_);
  for (const std::size_t slot : {0, 1}) {
    if (slot_in_use_ != slot && !(waiting_ && waiting_->slot == slot)) slots_.warm(slot, bytes);
  }
}

void Saver::save(std::int64_t step, const std::function<std::shared_ptr<Contents>()>& capture) {
  std::shared_ptr<Contents> contents;
  std::string structure;
  const std::vector<std::string> summaries = callers_->together([&] {
    rethrow_failure();
    if (step < 0) fail_invalid("a checkpoint's step must be 0 or more, not ", step);
    contents = capture();
    check_fits_manifest(contents->values);
    if (contents->before_save) contents->before_save(step);
    if (callers_->size() > 1) structure = describe_structure(contents->tensors);
    return concat(step, ' ', checksum_text(checksum_of(structure)));
  });
  check_alike(summaries, structure);
  if (callers_->size() > 1) compare_ranks(*contents, checksum_of(structure));
  last_ = {last_.claim, last_.sequence + 1, step};
  auto task = std::make_unique<Task>();
  task->label = {directory_.url(),    options_.run,     last_,
                 callers_->rank(),    callers_->size(), options_.keep,
                 wall_microseconds(), contents->values};
  if (callers_->rank() != 0) task->label.values = {.own = contents->values.own};

  // The other ranks' threads wait for this number, so even a task that has failed is handed over.
  std::exception_ptr failure;
  try {
    follow_layout(contents->tensors);
    task->layout = layout_;
    task->tensors = tensors_;
    fill(*task, contents);
  } catch (...) {
    failure = std::current_exception();
  }
  const bool is_live = task->source && !task->slot;
  {
    const std::scoped_lock lock(mutex_);
    waiting_ = std::move(task);
  }
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
  if (!is_live) return;
  std::unique_lock lock(mutex_);
  try {
    wait_until(lock, [&] { return finished_ >= last_.sequence; });
  } catch (...) {
    *state_moved_on_ = true;
    throw;
  }
}

void Saver::compare_ranks(Contents& contents, std::uint64_t structure) {
  const std::vector<std::string> names = comparison_.run(*callers_, contents, structure);
  if (names.empty() || callers_->rank() != 0 || std::exchange(told_of_differences_, true)) return;
  options_.notes(concat("the ranks hold different values of ", first_and_count(names),
                        ", so each saves its own. If they should be equal, the ranks have drifted "
                        "apart. Otherwise put them in a PerRank"));
}

void Saver::check_alike(const std::vector<std::string>& summaries, const std::string& structure) {
  const auto other =
      std::ranges::find_if(summaries, [&](auto& text) { return text != summaries[0]; });
  if (other == summaries.end()) return;
  const auto rank = other - summaries.begin();
  const auto step_in = [](const std::string& summary) {
    return summary.substr(0, summary.find(' '));
  };
  if (step_in(*other) != step_in(summaries[0])) {
    fail(ErrorKind::kMismatch, "rank 0 saves step ", step_in(summaries[0]), ", but rank ", rank,
         " step ", step_in(*other));
  }
  const bool is_compared = callers_->rank() == 0 || callers_->rank() == rank;
  const std::vector<std::string> lists = callers_->gather(is_compared ? structure : "");
  const std::vector<std::string> first = split(lists[0], '\n');
  const std::vector<std::string> second = split(lists[rank], '\n');
  const auto [a, b] = std::ranges::mismatch(first, second);
  fail(ErrorKind::kMismatch, "the ranks save different states: rank 0 has ",
       a == first.end() ? "nothing more" : *a, " where rank ", rank, " has ",
       b == second.end() ? "nothing more" : *b,
       ". Put what differs between ranks in a PerRank, as in track(model=convoy.PerRank(model))");
}

void Saver::fill(Task& task, const std::shared_ptr<Contents>& contents) {
  const Header& header = layout_->header;
  const std::string label = task.label.encode();
  const std::uint64_t bytes = header.file_size() + label.size();
  std::size_t slot = 0;
  while (task.snapshot == nullptr && slots_.count_for(bytes) > 0) {
    {
      std::unique_lock lock(mutex_);
      const bool has_two = slots_.count_for(bytes) > 1;
      if (!has_two) wait_until(lock, [&] { return !is_writing_; });
      // Spare the snapshot that is being stored, or else the one that is next, so that it stays
      // intact if this process dies during the copy.
      const auto spared = is_writing_ || !waiting_ ? slot_in_use_ : waiting_->slot;
      slot = has_two && spared == 0 ? 1 : 0;
      if (waiting_ && waiting_->slot == slot) waiting_.reset();
    }
    task.snapshot = slots_.take(slot, bytes);
  }
  if (task.snapshot == nullptr) {
    if (!std::exchange(told_of_shortage_, true)) {
      options_.notes(concat("there is too little memory for a snapshot of ", size_text(bytes),
                            ", so training waits while each checkpoint is stored"));
    }
    state_moved_on_ = std::make_shared<std::atomic<bool>>(false);
    task.source = live_source(layout_, contents, state_moved_on_);
    return;
  }

  task.slot = slot;
  if (!std::exchange(announced_.at(slot), true)) options_.on_snapshot(task.snapshot->descriptor());
  std::byte* out = task.snapshot->begin_filling();
  copy_part(*layout_, *contents, out);
  task.snapshot->seal(header.file_size(), label);
  task.source = std::make_unique<fs::MemorySource>(
      std::string_view(reinterpret_cast<const char*>(out), header.file_size()));
  if (last_.sequence == 1) slots_.warm(1 - slot, bytes);
}

void Saver::wait() {
  {
    std::unique_lock lock(mutex_);
    wait_until(lock, [&] { return finished_ >= last_.sequence; });
  }
  rethrow_failure();
}

bool Saver::has_failed() {
  const std::scoped_lock lock(mutex_);
  return failure_ != nullptr;
}

void Saver::rethrow_failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

/// It has no deadline, since the storage operations and the writers' communicator have their own.
void Saver::wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition) {
  while (!changed_.wait_for(lock, kWaitSlice, condition)) {
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
}

void Saver::write_in_turn() {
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
      for (const std::string& text : writers_->gather(concat(sequence))) {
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

void Saver::store(Task& task) {
  const TimePoint start = Clock::now();
  writers_->together([&] {
    if (!task.source)
      fail(ErrorKind::kSystem, "the state of step ", task.label.id.step, " could not be copied");
    return "";
  });
  const Retention retention =
      store_together(*writers_, directory_, task.label, task.layout->header, *task.source,
                     task.snapshot != nullptr, damaged_, options_.notes);
  if (task.snapshot != nullptr) task.snapshot->mark_stored();
  last_stored_slot_ = task.slot;
  warn_of_non_finite(task, retention);
  options_.on_stored(task.label, Clock::now() - start);
}

/// Buffers and scalars that were never finite are masks and best losses, and need no warning.
void Saver::warn_of_non_finite(const Task& task, const Retention& retention) {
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
