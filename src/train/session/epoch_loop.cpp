#include "train/session/epoch_loop.h"

#include "base/error.h"
#include "base/system.h"
#include "base/warn_once.h"
#include "base/wire.h"
#include "telemetry/time_accounting.h"
#include "train/comm/group_status.h"
#include "train/comm/placement.h"
#include "train/embedding/embedding_session.h"
#include "train/embedding/shrink_log.h"
#include "train/embedding/table_saves.h"
#include "train/state/random.h"

namespace convoy::train {
namespace {

constexpr const char* kRandomName = "convoy.random";
constexpr char kAfterEpoch = 'e';
constexpr char kAfterBatch = 'b';

}  // namespace

EpochLoop::EpochLoop(const Options& options, const SavePolicy& policy,
                     std::shared_ptr<Checkpoints> checkpoints, StateAdapter adapter)
    : options_(options),
      interval_(options.save_interval ? save_interval_of(*options.save_interval) : policy.interval),
      checkpoints_(std::move(checkpoints)),
      adapter_(with_tables(std::move(adapter), policy)) {
  if (has_entered_steps() && checkpoints_) {
    fail_invalid(
        "job.epochs and job.batches cannot follow job.steps, after which the ranks may be others");
  }
  // A worker that joins a live job has only the set-up to run: the team is past this loop.
  is_over_ = read_placement(current_environment()).joins_as.has_value();
  if (is_over_) checkpoints_.reset();
  if (!checkpoints_) return;
  stop_logging_shrinks();
  try {
    checkpoints_->claim();
    load();
    // Also refuses a state that cannot be saved, now and not after the first epoch.
    if (!is_over_) prepare();
  } catch (...) {
    close();
    throw;
  }
  signals_.emplace(policy.signals);
  last_save_ = Clock::now();
}

void EpochLoop::load() {
  StateAdapter loading = adapter_;
  bool is_ours = false;
  loading.stage = [&](const Stored* stored) -> std::function<void()> {
    const std::int64_t loop = decode_position(stored->manifest().position)["loop"];
    is_ours = loop == options_.index;
    if (is_ours) return stage(*stored);
    return [this, loop, step = stored->manifest().step] {
      is_over_ = loop > options_.index;
      if (is_over_ && checkpoints_->peers().rank() == 0) notify(skip_notice(options_.index, loop));
      all_batches_ = step;
    };
  };
  const checkpoint::Loaded loaded = checkpoints_->load(loading);
  if (!loaded.id || !is_ours) return;
  has_checkpoint_ = true;
  // A loop that is over is followed by the script's own calls of `shrink`, once more.
  if (!is_over_ && !resume_) repeat_logged_shrinks(checkpoints_->url(), all_batches_);
  if (is_over_ && loaded.from_memory) {  // It may be there only because storing it has failed.
    checkpoints_->save(all_batches_, with_position(false));
    checkpoints_->wait();
  }
  if (checkpoints_->peers().rank() != 0) return;
  const std::string source = concat(loaded.from_memory ? "the snapshot in memory of " : "",
                                    fs::join_path(checkpoints_->url(), loaded.id->name()));
  notify(is_over_ ? concat("all ", counted(epoch_, "epoch"), " are done, by ", source)
                  : concat("resuming at epoch ", epoch_,
                           resume_ ? concat(", batch ", resume_->batches) : "", " from ", source));
}

std::function<void()> EpochLoop::stage(const Stored& stored) {
  Position position = decode_position(stored.manifest().position);
  if (!position.contains("batches")) {
    fail(ErrorKind::kMismatch,
         "the checkpoint was saved by job.steps, and this loop is job.epochs");
  }
  std::function<void()> apply = adapter_.stage(&stored);
  Randoms random;
  if (stored.own()) {
    const std::string bytes = bytes_of_tensor(stored.fetch({{kRandomName}})[0]);
    WireReader in(bytes);
    random = {in.text(), in.text(), in.text()};
  }
  return [=, this, step = stored.manifest().step, ranks = stored.manifest().world_size]() mutable {
    apply();
    random_ = random;
    all_batches_ = step;
    steps_at_opening_ = position.contains("steps") ? position["steps"] : step;
    first_epoch_ = epoch_ = position["epoch"];
    is_over_ = options_.epochs >= 0 && epoch_ >= options_.epochs;
    restore(position["pass"] < 0 ? random_.now : random_.epoch);
    if (position["pass"] < 0) return;
    resume_ = {position["pass"], position["batches"], ranks, position["batch_size"]};
  };
}

void EpochLoop::restore(const std::string& random) const {
  if (!random.empty()) set_random_state(random, options_.device, adapter_);
}

StateAdapter EpochLoop::with_position(bool inside) const {
  return {.capture = [this, inside](Captured* captured) {
    WireWriter random;
    random.text(inside ? random_.epoch : "")
        .text(inside ? random_.pass : "")
        .text(get_random_state(options_.device, adapter_));
    captured->add(kRandomName, tensor_of_bytes(random.bytes()), checkpoint::Sharing::kOwn);
    adapter_.capture(captured);
    captured->values.position = encode_position({{"loop", options_.index},
                                                 {"epoch", epoch_},
                                                 {"pass", inside ? pass_ : -1},
                                                 {"batches", inside ? batches_ : 0},
                                                 {"batch_size", batch_size_},
                                                 {"steps", steps_done()}});
  }};
}

std::int64_t EpochLoop::steps_done() const {
  return is_accounting_ ? telemetry::own_time_accounting().step() : steps_at_opening_;
}

void EpochLoop::begin_accounting(bool is_in_pass) {
  steps_at_opening_ = steps_done();
  is_accounting_ = true;
  telemetry::own_time_accounting().begin_step(options_.index, steps_at_opening_, is_in_pass);
}

void EpochLoop::set_fetching(bool is_fetching) {
  telemetry::own_time_accounting().switch_to(is_fetching ? telemetry::TimeUse::kData
                                                         : telemetry::TimeUse::kTraining);
}

void EpochLoop::prepare() {
  if (checkpoints_) checkpoints_->prepare(with_position(true));
}

std::optional<std::int64_t> EpochLoop::next_epoch(bool is_last) {
  if (checkpoints_) meet_at_servers();
  const auto is_done = [&] {
    return is_last || (options_.epochs >= 0 && epoch_ >= options_.epochs);
  };
  if (std::exchange(is_running_, true) && !is_over_) {
    ++epoch_;
    if (pass_ < 0) ++all_batches_;  // A checkpoint's step counts such an epoch as one batch.
    if (pass_ < 0 && is_accounting_ && steps_done() == steps_at_opening_)
      telemetry::own_time_accounting().finish_step();
    resume_.reset();
    if (checkpoints_) {
      save_after_epoch(is_done());
      if (is_done()) checkpoints_->wait();
    }
  }
  is_over_ |= is_done();
  if (is_over_) {
    // After the last save, so that a run which is given more epochs goes on as an unbroken one.
    if (!is_last && !is_closed_) adapter_.flush();
    if (!is_last && checkpoints_ && has_checkpoint_) log_shrinks(checkpoints_->url(), all_batches_);
    close();
    return std::nullopt;
  }
  pass_ = -1;
  batches_ = 0;
  if (checkpoints_ && !resume_) random_.epoch = get_random_state(options_.device, adapter_);
  if (!resume_) begin_accounting(false);  // To skip batches is still to start up.
  return epoch_;
}

void EpochLoop::save_after_epoch(bool is_final) {
  // Where no batch of the epoch has ended with an update, the front may be unable to see updates.
  const bool can_tell = std::exchange(has_seen_update_, false);
  Verdict verdict = agree(kAfterEpoch, interval_, !can_tell || adapter_.is_settled());
  verdict.is_due |= is_final || is_owed_;
  if (!verdict.can_save && !is_final) {
    is_owed_ = verdict.is_due;  // The save follows the next update, in the next epoch.
    return;
  }
  if (!verdict.can_save && checkpoints_->peers().rank() == 0) {
    warn_once(
        "the last epoch ends with accumulated gradients, which no checkpoint holds. A run that is "
        "given more epochs starts without them. Make an update after the last batch");
  }
  act(verdict, false);
}

std::optional<std::int64_t> EpochLoop::begin_pass(std::optional<double> save_interval,
                                                  std::optional<std::int64_t> save_every,
                                                  std::int64_t batch_size) {
  if (save_every && *save_every < 1)
    fail_invalid("save_every must be at least 1, not ", *save_every);
  // The epochs' interval of 0 means every epoch, not every batch.
  pass_interval_ = save_interval    ? save_interval_of(*save_interval)
                   : interval_ > 0s ? interval_
                                    : Duration::max();
  save_every_ = save_every;
  batch_size_ = batch_size;
  ++pass_;
  batches_ = 0;
  if (resume_ && pass_ < resume_->pass) return std::nullopt;
  if (is_resuming()) {
    // The script's code since the epoch's start has run a second time, and may have changed it.
    checkpoints_->load(adapter_);
    restore(random_.pass);
    batches_ = batches_to_skip();
  } else if (checkpoints_) {
    random_.pass = get_random_state(options_.device, adapter_);
  }
  return batches_;
}

/// As many as cover no more samples than were seen.
std::int64_t EpochLoop::batches_to_skip() const {
  const bool are_known = batch_size_ > 0 && resume_->batch_size > 0;
  const std::int64_t before = resume_->ranks * (are_known ? resume_->batch_size : 1);
  const std::int64_t now = checkpoints_->peers().size() * (are_known ? batch_size_ : 1);
  const std::int64_t count = resume_->batches * before / now;
  if (before != now && checkpoints_->peers().rank() == 0) {
    notify(concat("the global batch has changed, so the ", resume_->batches,
                  " batches of the checkpoint count as ", count));
  }
  return count;
}

void EpochLoop::skipped() {
  begin_accounting(true);
  if (checkpoints_)
    adapter_.is_settled();  // What happened before the pass is not its first batch's.
  if (!is_resuming()) return;
  restore(random_.now);
  resume_.reset();
}

void EpochLoop::count_batch() {
  ++batches_;
  ++all_batches_;
  telemetry::own_time_accounting().finish_step();
}

void EpochLoop::finish_batch(bool is_last) {
  count_batch();
  if (!checkpoints_) return;
  is_owed_ |= save_every_ && batches_ % *save_every_ == 0;
  Verdict verdict = agree(kAfterBatch, pass_interval_, adapter_.is_settled());
  verdict.is_due |= is_owed_ || is_last;
  has_seen_update_ |= verdict.can_save;
  if (verdict.can_save) act(verdict, true);
  if (is_last) checkpoints_->wait();
}

EpochLoop::Verdict EpochLoop::agree(char place, Duration interval, bool is_settled) {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCommunication);
  const bool is_due = Clock::now() - last_save_ >= interval;
  const std::string own{place, static_cast<char>(is_due), static_cast<char>(is_settled),
                        static_cast<char>(checkpoints_->has_failed()),
                        static_cast<char>(StopSignals::received())};
  const std::vector<std::string> all = checkpoints_->peers().gather(own);
  Verdict verdict{.is_due = all[0].at(1) != 0};
  bool has_failed = false;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].at(0) != all[0][0]) {
      const bool is_first = all[0][0] == kAfterEpoch;
      fail(ErrorKind::kMismatch, "rank ", is_first ? 0 : rank, " has ended its epoch, but rank ",
           is_first ? rank : 0, " has more batches. Give all ranks the same number");
    }
    verdict.can_save &= all[rank].at(2) != 0;
    has_failed |= all[rank].at(3) != 0;
    verdict.signal = std::max<int>(verdict.signal, all[rank].at(4));
  }
  if (has_failed) checkpoints_->wait();  // It throws, now and not an interval later.
  return verdict;
}

void EpochLoop::act(const Verdict& verdict, bool inside) {
  if (!verdict.is_due && verdict.signal == 0) return;
  if (verdict.signal != 0) signals_->agree_on(verdict.signal);
  checkpoints_->save(all_batches_, with_position(inside));
  last_save_ = Clock::now();
  is_owed_ = false;
  has_checkpoint_ = true;
  if (verdict.signal == 0) return;
  checkpoints_->wait();
  if (checkpoints_->peers().rank() == 0) {
    notify(concat("saved at epoch ", epoch_, inside ? concat(", batch ", batches_) : "", " on ",
                  signal_name(verdict.signal)));
  }
  close();
  throw AgreedStop(verdict.signal);
}

void EpochLoop::close() {
  if (checkpoints_) std::exchange(checkpoints_, nullptr)->close();
  if (std::exchange(is_accounting_, false)) telemetry::own_time_accounting().leave_loop();
  signals_.reset();
  adapter_ = {};  // A front of Python's refers to the owner of this object.
  is_over_ = is_closed_ = true;
}

}  // namespace convoy::train
