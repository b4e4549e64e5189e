#include "checkpoint/saver.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/wire.h"

namespace convoy::checkpoint {
namespace {

constexpr std::uint64_t kLabelAllowance = std::uint64_t{256} << 10;

/// Keeps a closed saver's snapshots in place of those before, so that a process has at most two.
void retire(std::vector<Snapshot> snapshots) {
  static std::mutex mutex;
  static auto& retired = *new std::vector<Snapshot>;  // Savers may close after statics are gone.
  const std::scoped_lock lock(mutex);
  for (Snapshot& snapshot : retired) snapshot.release();
  retired = std::move(snapshots);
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

/// The writer reports a failure, on all ranks.
void await_outside_part(Writer::Task& task) {
  try {
    if (task.outside.await && !task.outside.await()) task.is_dropped = true;
  } catch (...) {
    task.failure = std::current_exception();
  }
}

}  // namespace

Saver::Saver(Directory directory, SaverOptions options, std::shared_ptr<Peers> callers,
             std::shared_ptr<Peers> writers, SaverTeam team)
    : directory_(std::move(directory)),
      options_(std::move(options)),
      callers_(std::move(callers)),
      slots_(options_.memory_limit) {
  retire({});
  if (!options_.is_independent) {
    team.holds_claim = callers_->rank() == 0;
    callers_->together([&] {
      follow_team(team);
      return "";
    });
  }
  writer_.emplace(directory_, options_, std::move(writers), claim_ ? &*claim_ : nullptr);
}

void Saver::follow_team(const SaverTeam& team) {
  finish_copy();
  team_ = team;
  slots_.set_neighbours(team.neighbours);
  // A rank that is gone may have begun one more save than this rank knows of.
  if (std::exchange(has_had_team_, true)) ++sequence_;
  unconfirmed_.reset();
  mirrored_.reset();
  do_all_see_directory_ = !team.spans_machines || !directory_.storage().is_local();
  has_sealed_in_team_ = told_of_whole_ = false;
  claim_number_ = claim_number();
  if (!team.holds_claim) claim_.reset();
  if (team.holds_claim && !claim_) {
    claim_.emplace(directory_, Holder::self(options_.run, team.generation), options_.notes,
                   team.least_claim, team.claims_in_background);
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
Saver::~Saver() {
  try {
    finish_copy();
  } catch (const std::exception& error) {
    options_.notes(error.what());
  }
  writer_.reset();
  // The launcher holds the descriptors until the job ends. A failure may be closing this Saver, and
  // the ranks then resume from memory. So all stays that is not older than a stored snapshot.
  std::vector<Snapshot> kept;
  const bool is_newest_stored = newest_ && slots_.at(*newest_).is_stored();
  for (const std::size_t slot : {0, 1}) {
    Snapshot& snapshot = slots_.at(slot);
    const std::optional<Image> image = snapshot.image();
    if (!image || (is_newest_stored && slot != newest_) ||
        (snapshot.is_stored() && options_.run.empty())) {
      snapshot.release();
    } else if (snapshot.is_stored() || !image->label.is_checkpoint) {
      kept.push_back(std::move(snapshot));
    }
  }
  if (!kept.empty()) retire(std::move(kept));
}

void Saver::follow_layout(const std::vector<TensorInfo>& tensors, int rank, int size) {
  if (layout_ && tensors == *tensors_ && layout_place_ == std::pair(rank, size)) return;
  layout_ = std::make_shared<Layout>(plan_layout(tensors, rank, size, options_.is_independent));
  tensors_ = std::make_shared<std::vector<TensorInfo>>(tensors);
  layout_place_ = {rank, size};
}

void Saver::prepare(const std::vector<TensorInfo>& tensors, std::uint64_t more) {
  finish_copy();
  follow_layout(tensors, callers_->rank(), callers_->size());
  expected_bytes_ = layout_->header.file_size() + more / callers_->size() + kLabelAllowance;
  for (const std::size_t slot : {0, 1}) {
    if (!writer_->uses(slot) && slot != mirrored_) slots_.warm(slot, expected_bytes_);
  }
}

bool Saver::is_being_mirrored() { return mirrored_ && !slots_.at(*mirrored_).next_mirror_time(); }

std::optional<std::size_t> Saver::slot_for_snapshot(std::uint64_t bytes) {
  const std::size_t count = slots_.count_for(bytes);
  if (count == 0 && !std::exchange(told_of_no_snapshots_, true)) {
    options_.notes(concat("warning: there is too little memory for a snapshot of ",
                          size_text(bytes), ", so a restart will go back to the last checkpoint"));
  }
  const std::size_t older = newest_ == 0 ? 1 : 0;
  for (const std::size_t slot : {older, 1 - older}) {
    if (slot < count && !writer_->uses(slot) && (slot != mirrored_ || count == 1)) return slot;
  }
  return std::nullopt;
}

bool Saver::can_take_snapshot() {
  finish_copy();
  const auto slot = is_being_mirrored() ? std::nullopt : slot_for_snapshot(expected_bytes_);
  if (slot) slots_.warm(*slot, expected_bytes_);
  return slot && slots_.is_warm(*slot, expected_bytes_);
}

std::shared_ptr<Contents> Saver::capture_together(Writer::Task& task, const Capture& capture,
                                                  bool& is_mirrored) {
  Label& label = task.label;
  std::shared_ptr<Contents> contents;
  std::string structure;
  std::vector<std::string> summaries = callers_->together([&] {
    finish_copy();
    if (label.is_checkpoint) writer_->rethrow_failure();
    if (label.id.step < 0)
      fail_invalid("a checkpoint's step must be 0 or more, not ", label.id.step);
    if (label.is_checkpoint && options_.is_independent && claim_) claim_->ensure();
    contents = capture();
    check_fits_manifest(contents->values);
    if (contents->before_save) task.outside = contents->before_save(label.id.step);
    if (callers_->size() > 1) structure = describe_structure(contents->tensors);
    // While the mirrored snapshot is being stored, to mirror the other would leave no slot free.
    const bool may_mirror =
        !mirrored_ ||
        (!writer_->uses(*mirrored_) &&
         slots_.at(*mirrored_).next_mirror_time().value_or(TimePoint::max()) <= Clock::now());
    WireWriter out;
    out.integer(claim_ ? claim_->number() : 0).integer(label.id.sequence).flag(may_mirror);
    return out.text(concat(label.id.step, ' ', checksum_text(checksum_of(structure)))).bytes();
  });
  is_mirrored = team_.has_mirrors;
  for (std::string& summary : summaries) {
    WireReader in(summary);
    label.id.claim = std::max(label.id.claim, in.integer());
    label.id.sequence = std::max(label.id.sequence, in.integer());
    is_mirrored &= in.flag() || label.is_checkpoint;
    summary = in.text();
  }
  claim_number_ = label.id.claim;
  // Independent ranks are compared, and repaired, only before a checkpoint.
  const bool are_alike = std::ranges::count(summaries, summaries[0]) == std::ssize(summaries);
  if (!are_alike && options_.is_independent && !label.is_checkpoint) return nullptr;
  check_alike(summaries, structure);
  if (callers_->size() > 1 && !options_.is_independent)
    compare_ranks(*contents, checksum_of(structure), label.is_checkpoint);
  label.values = callers_->rank() == 0 ? contents->values : Values{.own = contents->values.own};
  return contents;
}

void Saver::take(std::int64_t step, const Capture& capture, bool is_checkpoint, bool may_overlap) {
  auto task = std::make_unique<Writer::Task>();
  // A snapshot sorts after the last checkpoint, by its step, and before the next.
  task->label = {.directory = directory_.url(),
                 .run = options_.run,
                 .id = {0, sequence_ + (is_checkpoint ? 1 : 0), step},
                 .rank = callers_->rank(),
                 .world_size = callers_->size(),
                 .keep = options_.keep,
                 .time = wall_microseconds(),
                 .generation = team_.generation,
                 .is_checkpoint = is_checkpoint};
  bool is_mirrored = false;
  const std::shared_ptr<Contents> contents = capture_together(*task, capture, is_mirrored);
  if (!contents) return;
  sequence_ = task->label.id.sequence;
  if (is_checkpoint && options_.is_independent && !begin_independent_save(task->label, *contents))
    return;
  if (is_checkpoint) submitted_ = sequence_;
  if (!is_checkpoint && has_sealed_in_team_ && !std::exchange(told_of_whole_, true))
    options_.on_whole();

  std::string label;
  std::byte* out = nullptr;
  bool is_deferred = false;
  try {
    follow_layout(contents->tensors, task->label.rank, task->label.world_size);
    task->layout = layout_;
    task->tensors = tensors_;
    label = task->label.encode();
    out = begin_snapshot(*task, layout_->header.file_size() + label.size());
    is_deferred = out != nullptr && copy_part(*layout_, *contents, out, may_overlap);
  } catch (...) {
    if (is_checkpoint) writer_->submit(std::move(task));
    throw;
  }
  if (out == nullptr) {
    if (is_checkpoint) store_from_tensors(std::move(task), contents);
    return;
  }
  const bool takes_long = is_deferred || task->outside.await;
  auto conclude = [=, this, task = std::move(task), &copied = *contents,
                   is_kept = is_kept_.emplace().get_future()]() mutable {
    return conclude_copy(std::move(task), is_deferred ? &copied : nullptr, label, is_mirrored,
                         std::move(is_kept));
  };
  copied_ = contents;
  copying_ =
      std::async(takes_long ? std::launch::async : std::launch::deferred, std::move(conclude));
  if (is_checkpoint) keep_snapshot();
}

bool Saver::begin_independent_save(Label& label, const Contents& contents) {
  if (!do_all_see_directory_) {
    const std::vector<std::string> answers =
        callers_->together([&] { return has_claim_file(directory_, label.id.claim) ? "yes" : ""; });
    do_all_see_directory_ = std::ranges::count(answers, "") == 0;
  }
  if (!do_all_see_directory_) {
    if (std::ranges::any_of(contents.tensors, is_shard, &TensorInfo::sharing)) {
      fail(ErrorKind::kSystem, "not all nodes see ", directory_.url(),
           ". A sharded model needs a checkpoint directory on shared storage");
    }
    label.rank = 0;
    label.world_size = 1;
    label.values = contents.values;
  }
  unconfirmed_ = {label, Clock::now()};
  unconfirmed_->label.rank = callers_->rank();
  return do_all_see_directory_ || claim_;
}

Saver::Outcome Saver::confirm() {
  if (std::ranges::count(callers_->gather(writer_->is_over(submitted_) ? "" : "busy"), "busy") > 0)
    return Outcome::kStoring;
  const Unconfirmed save = std::exchange(unconfirmed_, std::nullopt).value();
  const Id& id = save.label.id;
  const bool has_committed = writer_->has_committed(id.sequence);
  try {
    const std::vector<std::string> outcomes = callers_->together([&] {
      finish_copy();
      writer_->rethrow_failure();
      return writer_->take_dropped() ? "dropped" : has_committed ? "committed" : "";
    });
    if (std::ranges::count(outcomes, "dropped") > 0) return Outcome::kDropped;
    // A network file system may have hidden the last receipts from each other's writers.
    if (std::ranges::count(outcomes, "committed") == 0) {
      callers_->together([&] {
        if (!claim_ || commit_if_complete(directory_, save.label, {}, options_.notes)) return "";
        fail(ErrorKind::kSystem, "the checkpoint of step ", id.step,
             " was not stored: this node does not see all ranks' parts");
      });
    }
  } catch (const Error& error) {
    if (claim_ && error.kind() == ErrorKind::kSystem && directory_.storage().is_local())
      take_back(directory_, id, options_.notes);
    throw;
  }
  if (has_committed) return Outcome::kCommitted;
  if (save.slot) slots_.at(*save.slot).mark_stored();
  options_.on_stored(save.label, Clock::now() - save.start);
  return Outcome::kCommitted;
}

void Saver::keep_snapshot() {
  if (!is_kept_) return;
  std::exchange(is_kept_, std::nullopt)->set_value(true);
  if (copying_.wait_for(0s) == std::future_status::deferred) finish_copy();
}

std::byte* Saver::begin_snapshot(Writer::Task& task, std::uint64_t bytes) {
  expected_bytes_ = bytes;
  while (task.snapshot == nullptr && slots_.count_for(bytes) > 0) {
    const std::size_t spared =
        (is_being_mirrored() || !mirrored_ ? newest_ : mirrored_).value_or(1);
    task.slot = task.label.is_checkpoint ? writer_->free_a_slot(slots_.count_for(bytes), 1 - spared)
                                         : slot_for_snapshot(bytes);
    if (!task.slot) break;
    if (mirrored_ == task.slot) mirrored_.reset();
    if (newest_ == task.slot) newest_ = 1 - *task.slot;
    task.snapshot = slots_.take(*task.slot, bytes);
  }
  if (task.snapshot == nullptr) {
    task.slot.reset();
    return nullptr;
  }
  if (unconfirmed_ && (task.label.is_checkpoint || unconfirmed_->slot == task.slot))
    unconfirmed_->slot = task.label.is_checkpoint ? task.slot : std::nullopt;
  if (!std::exchange(announced_.at(*task.slot), true))
    options_.on_snapshot(task.snapshot->descriptor());
  return task.snapshot->begin_filling();
}

std::optional<Saver::Sealed> Saver::conclude_copy(std::unique_ptr<Writer::Task> task,
                                                  Contents* deferred, const std::string& label,
                                                  bool is_mirrored, std::future<bool> is_kept) {
  Snapshot& snapshot = *task->snapshot;
  try {
    task->is_dropped = (deferred != nullptr && !deferred->copy_deferred()) || !is_kept.get();
    // Not later, since the launcher would store a sealed snapshot whatever else is missing.
    await_outside_part(*task);
    if (!task->is_dropped && !task->failure) {
      snapshot.seal(task->label.id.step, task->layout->header.file_size(), label);
      task->source = std::make_unique<fs::MemorySource>(snapshot.image().value().bytes());
      if (is_mirrored) options_.mirror(snapshot.descriptor());
    }
  } catch (...) {
    if (task->label.is_checkpoint) writer_->submit(std::move(task));
    throw;
  }
  const auto sealed =
      !task->source ? std::nullopt : std::optional(Sealed{task->slot.value(), is_mirrored});
  if (task->label.is_checkpoint) writer_->submit(std::move(task));
  return sealed;
}

void Saver::finish_copy() {
  if (!copying_.valid()) return;
  if (is_kept_) std::exchange(is_kept_, std::nullopt)->set_value(false);
  copying_.wait();
  copied_.reset();  // On this thread, since to free Python's tensors takes Python's lock.
  const std::optional<Sealed> sealed = copying_.get();
  if (!sealed) return;
  const std::size_t slot = sealed->slot;
  newest_ = slot;
  has_sealed_in_team_ = true;
  if (sealed->is_mirrored) mirrored_ = slot;
  // Only now, since to allocate memory would slow the copy.
  if (!writer_->uses(1 - slot) && mirrored_ != 1 - slot && !announced_.at(1 - slot))
    slots_.warm(1 - slot, expected_bytes_);
}

void Saver::store_from_tensors(std::unique_ptr<Writer::Task> task,
                               const std::shared_ptr<Contents>& contents) {
  if (!std::exchange(told_of_shortage_, true)) {
    options_.notes(concat("there is too little memory for a snapshot of ",
                          size_text(expected_bytes_),
                          ", so training waits while each checkpoint is stored"));
  }
  const auto state_moved_on = std::make_shared<std::atomic<bool>>(false);
  await_outside_part(*task);
  task->source = live_source(layout_, contents, state_moved_on);
  writer_->submit(std::move(task));
  try {
    writer_->wait_for(submitted_);
  } catch (...) {
    *state_moved_on = true;
    throw;
  }
}

void Saver::compare_ranks(Contents& contents, std::uint64_t structure, bool is_checkpoint) {
  const std::vector<std::string> names =
      comparison_.run(*callers_, contents, structure, is_checkpoint);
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

void Saver::wait() {
  finish_copy();
  writer_->wait_for(submitted_);
  writer_->rethrow_failure();
}

}  // namespace convoy::checkpoint
