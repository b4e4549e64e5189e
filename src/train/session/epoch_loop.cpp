#include "train/session/epoch_loop.h"

#include <bit>

#include "base/error.h"
#include "base/system.h"
#include "base/warn_once.h"
#include "base/wire.h"
#include "telemetry/time_accounting.h"
#include "train/embedding/shrink_log.h"
#include "train/embedding/table_saves.h"
#include "train/embedding/trainer_role.h"
#include "train/state/position.h"
#include "train/state/random.h"

namespace convoy::train {
namespace {

constexpr const char* kRandomName = "convoy.random";
constexpr std::string_view kPassPrefix = "batches_of_pass:";
/// Each attempt that fails has lost a parameter server.
constexpr int kMaxAttemptsToSave = 20;
constexpr char kAfterEpoch = 'e';
constexpr char kAfterBatch = 'b';

/// What each rank tells the others after a batch or an epoch. It travels as its own bytes.
struct LoopVote {
  char place;
  std::uint8_t signal;
  bool is_save_due;
  bool is_save_urgent;  ///< It is due even while other processes still store the last one.
  bool is_storing;
  bool is_snapshot_due;
  bool is_settled;
  bool has_failed;
};
using LoopVoteBytes = std::array<char, sizeof(LoopVote)>;

}  // namespace

EpochLoop::EpochLoop(std::unique_ptr<TrainingSession> session, std::int64_t epochs,
                     StateAdapter adapter, bool is_skipped)
    : session_(std::move(session)),
      epochs_(epochs),
      adapter_(with_tables(std::move(adapter), session_->policy())),
      is_over_(is_skipped) {
  if (!session_->checkpoints) return;
  stop_logging_shrinks();
  try {
    claim();
    load();
    // Also refuses a state that cannot be saved, now and not after the first epoch.
    if (!is_over_) prepare();
  } catch (...) {
    close();
    throw;
  }
  session_->begin();
}

void EpochLoop::claim() {
  if (is_catching_up()) return;
  if (const GroupPtr group = regrouped_trainers()) session_->checkpoints->move_to(group);
  session_->checkpoints->claim(adapter_.allows_snapshots && session_->policy().snapshot_budget > 0);
}

void EpochLoop::load() {
  using From = TrainingSession::Resumed::From;
  session_->begins_anew = [url = session_->checkpoints->url()](const Stored& stored) {
    return begins_new_run(stored, url);
  };
  const auto resumed = session_->resume([this](const Stored& stored) { return stage(stored); });
  all_batches_ = resumed.step;
  is_over_ |= resumed.from == From::kLaterLoop;
  if (resumed.from != From::kThisLoop) return;
  has_checkpoint_ = true;
  saved_batches_ = resumed.is_stored ? all_batches_ : 0;
  is_over_ |= session_->requests.is_stopped();
  // If the loop is over, the script is about to repeat its own calls of `shrink` anyway.
  if (!is_over_ && !resume_) repeat_logged_shrinks(resumed.directory, all_batches_);
  if (is_over_ && !resumed.is_stored &&
      !is_catching_up()) {  // Storing this snapshot may have failed.
    session_->checkpoints->save(all_batches_, with_position(false));
    session_->checkpoints->wait();
  }
  if (session_->checkpoints->peers().rank() != 0) return;
  notify(session_->requests.is_stopped() ? "the script has stopped this loop, by " + resumed.source
         : is_over_ ? concat("all ", counted(epoch_, "epoch"), " are done, by ", resumed.source)
                    : concat("resuming at epoch ", epoch_,
                             resume_ ? concat(", batch ", resume_->batches) : "", " from ",
                             resumed.source));
}

std::function<void()> EpochLoop::stage(const Stored& stored) {
  Position position = decode_position(stored.manifest().position);
  if (is_imported(position)) return adapter_.stage(&stored);
  if (!position.contains("batches")) {
    fail(ErrorKind::kMismatch,
         "the checkpoint was saved by job.steps, and this loop is job.epochs");
  }
  std::function<void()> apply = adapter_.stage(&stored);
  if (session_->begins_anew(stored)) {
    return [apply, this, step = stored.manifest().step] {
      apply();
      all_batches_ = step;
      is_over_ = epochs_ == 0;
    };
  }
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
    batches_of_pass_ = {{0, step}};  // For a checkpoint that does not say.
    for (const auto& [key, count] : position) {
      if (key.starts_with(kPassPrefix))
        batches_of_pass_[parse_integer(key.substr(kPassPrefix.size())).value_or(0)] = count;
    }
    steps_at_opening_ = position.contains("steps") ? position["steps"] : step;
    first_epoch_ = epoch_ = position["epoch"];
    is_over_ = epochs_ >= 0 && epoch_ >= epochs_;
    restore(position["pass"] < 0 ? random_.now : random_.epoch);
    if (position["pass"] < 0) return;
    resume_ = {position["pass"], position["batches"], ranks, position["batch_size"]};
  };
}

std::optional<EpochLoop::Place> EpochLoop::place_in(const checkpoint::Manifest& manifest,
                                                    std::int64_t loop, std::int64_t ranks,
                                                    std::int64_t batch_size) {
  Position position = decode_position(manifest.position);
  if (position["loop"] > loop) return Place{.is_over = true};
  if (position["loop"] < loop || !position.contains("batches")) return std::nullopt;
  const Resume resume{0, position["batches"], manifest.world_size, position["batch_size"]};
  return Place{position["epoch"], resume.batches_for(ranks, batch_size), false, manifest.state};
}

void EpochLoop::begin_at(std::int64_t epoch, std::int64_t batches) {
  first_epoch_ = epoch_ = epoch;
  first_batches_ = batches;
}

void EpochLoop::load_again() {
  const auto loaded = session_->checkpoints->load(adapter_).id;
  if (!loaded || loaded->step != all_batches_) {
    fail(ErrorKind::kSystem, "the state of step ", all_batches_,
         " was lost while the job resumed from it");
  }
}

void EpochLoop::repeat_load(bool state) {
  if (!has_checkpoint_) return;
  if (state && !resume_) load_again();
  restore(resume_ ? random_.epoch : random_.now);
}

void EpochLoop::restore(const std::string& random) const {
  if (!random.empty()) set_random_state(random, session_->device(), adapter_);
}

StateAdapter EpochLoop::with_position(bool inside) const {
  return {.capture = [this, inside](Captured* captured) {
    WireWriter random;
    random.text(inside ? random_.epoch : "")
        .text(inside ? random_.pass : "")
        .text(get_random_state(session_->device(), adapter_));
    captured->add(kRandomName, tensor_of_bytes(random.bytes()), checkpoint::Sharing::kOwn);
    adapter_.capture(captured);
    Position position{{"loop", session_->loop()},    {"epoch", epoch_},
                      {"pass", inside ? pass_ : -1}, {"batches", inside ? batches_ : 0},
                      {"batch_size", batch_size_},   {"steps", steps_done()}};
    for (const auto& [pass, count] : batches_of_pass_) position[concat(kPassPrefix, pass)] = count;
    session_->requests.write(position);
    captured->values.position = encode_position(position);
  }};
}

std::int64_t EpochLoop::steps_done() const {
  return is_accounting_ ? telemetry::own_time_accounting().step() : steps_at_opening_;
}

void EpochLoop::begin_accounting(bool is_in_pass) {
  steps_at_opening_ = steps_done();
  is_accounting_ = true;
  telemetry::own_time_accounting().begin_step(session_->loop(), steps_at_opening_, is_in_pass);
}

void EpochLoop::set_fetching(bool is_fetching) {
  telemetry::own_time_accounting().switch_to(is_fetching ? telemetry::TimeUse::kData
                                                         : telemetry::TimeUse::kTraining);
}

void EpochLoop::prepare() {
  if (session_->checkpoints && !is_catching_up())
    session_->checkpoints->prepare(with_position(true));
}

std::optional<std::int64_t> EpochLoop::next_epoch(bool is_last) {
  if (session_->checkpoints) meet_at_servers();
  const auto is_done = [&] { return is_last || (epochs_ >= 0 && epoch_ >= epochs_); };
  if (std::exchange(is_running_, true) && !is_over_ && !is_cut_short_) {
    ++epoch_;
    // A checkpoint's step counts such an epoch as one batch.
    if (pass_ < 0) session_->requests.note_step(++all_batches_);
    if (pass_ < 0 && is_accounting_ && steps_done() == steps_at_opening_)
      telemetry::own_time_accounting().finish_step();
    resume_.reset();
    if (session_->checkpoints && !is_catching_up()) {
      claim();
      save_after_epoch(is_done());
      if (is_done()) session_->checkpoints->wait();
    } else {
      session_->requests.give_up();
    }
  }
  is_over_ |= is_done() || is_cut_short_ || session_->requests.is_stopped();
  if (is_over_) {
    if (session_->checkpoints && session_->checkpoints->peers().rank() == 0) {
      session_->requests.warn_of_missing_best();
      // A run with a higher limit finishes this epoch, and must not find the effects of its end.
      if (is_cut_short_ && session_->requests.is_due()) {
        warn_once(
            "the loop was saved as job.batches ended it, so a later job.save or best value has no "
            "effect. Evaluate inside job.batches, or pin the last checkpoint");
      }
    }
    // Flush only after the last save, so that a run that is resumed with more epochs continues as
    // if it had never stopped.
    if (!is_last && !is_closed_) adapter_.flush();
    if (!is_last && session_->checkpoints && has_checkpoint_)
      log_shrinks(session_->checkpoints->url(), all_batches_);
    close();
    return std::nullopt;
  }
  pass_ = -1;
  batches_ = 0;
  if (session_->checkpoints) note_epoch_at_servers(session_->loop(), epoch_);
  if (session_->checkpoints && !resume_)
    random_.epoch = get_random_state(session_->device(), adapter_);
  if (!resume_) begin_accounting(false);  // Skipping batches counts as start-up time.
  return epoch_;
}

void EpochLoop::save_after_epoch(bool is_final) {
  // If no batch of this epoch ended with an update, the front end may be unable to detect updates.
  const bool can_tell = std::exchange(has_seen_update_, false);
  std::vector<recovery::StepVote> votes =
      gather_votes(kAfterEpoch, is_final || is_owed_, session_->policy().interval,
                   !can_tell || adapter_.is_settled());
  bool loses_gradients = false;
  for (recovery::StepVote& vote : votes)
    loses_gradients |= is_final && std::exchange(vote.is_accumulating, false);
  if (loses_gradients && session_->checkpoints->peers().rank() == 0) {
    warn_once(
        "the last epoch ends with accumulated gradients, which no checkpoint holds. A run that is "
        "given more epochs starts without them. Make an update after the last batch");
  }
  follow(votes, false, is_final);
}

std::optional<std::int64_t> EpochLoop::begin_pass(std::optional<double> save_interval,
                                                  std::optional<std::int64_t> save_every,
                                                  std::int64_t batch_size, bool follows_script,
                                                  std::optional<std::int64_t> max_steps) {
  // The ranks vote after each batch, so none can go on without the others.
  if (is_catching_up())
    fail(ErrorKind::kPeerLost, "lost a peer: under job.batches no trainer is replaced alone");
  forbid_replacement(true);
  if (max_steps && *max_steps < 0) fail_invalid("max_steps must be 0 or more, not ", *max_steps);
  if (save_every && *save_every < 1)
    fail_invalid("save_every must be at least 1, not ", *save_every);
  // The epochs' interval of 0 means every epoch, not every batch.
  pass_interval_ = save_interval                      ? save_interval_of(*save_interval)
                   : session_->policy().interval > 0s ? session_->policy().interval
                                                      : Duration::max();
  save_every_ = save_every;
  // A script that saves only between epochs need not track what it adds up during one.
  may_snapshot_in_pass_ = save_every || pass_interval_ != Duration::max();
  batch_size_ = batch_size;
  ++pass_;
  batches_ = std::exchange(first_batches_, 0);
  max_steps_ = max_steps;
  if (resume_ && pass_ < resume_->pass) return std::nullopt;
  if (max_steps && batches_of_pass_[pass_] >= *max_steps && !is_owed_) {
    is_cut_short_ = true;
    return std::nullopt;
  }
  if (is_resuming()) {
    // The script's code since the epoch's start has run a second time, and may have changed it.
    if (follows_script) load_again();
    restore(random_.pass);
    batches_ = batches_to_skip();
  } else if (session_->checkpoints) {
    random_.pass = get_random_state(session_->device(), adapter_);
  }
  return batches_;
}

std::int64_t EpochLoop::Resume::batches_for(std::int64_t ranks_now, std::int64_t size_now) const {
  const bool are_known = size_now > 0 && batch_size > 0;
  return batches * ranks * (are_known ? batch_size : 1) / (ranks_now * (are_known ? size_now : 1));
}

std::int64_t EpochLoop::batches_to_skip() const {
  const int ranks = session_->checkpoints->peers().size();
  const std::int64_t count = resume_->batches_for(ranks, batch_size_);
  const bool has_changed = count != resume_->batches;
  if (has_changed && session_->checkpoints->peers().rank() == 0) {
    notify(concat("the global batch has changed, so the ", resume_->batches,
                  " batches of the checkpoint count as ", count));
  }
  return count;
}

void EpochLoop::skipped() {
  begin_accounting(true);
  if (session_->checkpoints)
    adapter_.is_settled();  // Keeps earlier changes from counting for the first batch.
  if (!is_resuming()) return;
  restore(random_.now);
  resume_.reset();
}

void EpochLoop::begin_batch() {
  if (session_->checkpoints) session_->checkpoints->keep_snapshot();
}

void EpochLoop::count_batch() {
  ++batches_;
  ++batches_of_pass_[pass_];
  session_->requests.note_step(++all_batches_);
  telemetry::own_time_accounting().finish_step();
}

bool EpochLoop::finish_batch(bool is_last) {
  count_batch();
  const bool is_at_limit = max_steps_ && batches_of_pass_[pass_] >= *max_steps_;
  if (is_cut_short_) return !is_at_limit;
  if (session_->checkpoints) {
    is_owed_ |= save_every_ && batches_ % *save_every_ == 0;
    const std::vector<recovery::StepVote> votes = gather_votes(
        kAfterBatch, is_last || is_at_limit || is_owed_, pass_interval_, adapter_.is_settled());
    has_seen_update_ |= std::ranges::none_of(votes, &recovery::StepVote::is_accumulating);
    follow(votes, true, is_last || is_at_limit);
  } else {
    session_->requests.give_up();
  }
  // With gradients accumulated, the pass goes on to the next update, where it can be saved.
  is_cut_short_ = ((is_last || is_at_limit) && !is_owed_) || session_->requests.is_stopped();
  if ((is_last || is_cut_short_) && session_->checkpoints) session_->checkpoints->wait();
  return !is_cut_short_;
}

std::vector<recovery::StepVote> EpochLoop::gather_votes(char place, bool is_save_needed,
                                                        Duration interval, bool is_settled) {
  const bool is_save_due = is_save_needed || session_->is_save_due(interval);
  // The end of an epoch that had batches has the same step as its last batch.
  const bool is_snapshot_due = adapter_.allows_snapshots && is_settled && !is_save_due &&
                               (place == kAfterBatch ? may_snapshot_in_pass_ : pass_ < 0) &&
                               session_->is_snapshot_due([this] { return with_position(true); });
  const telemetry::TimeScope spending(telemetry::TimeUse::kCommunication);
  const auto own = std::bit_cast<LoopVoteBytes>(
      LoopVote{.place = place,
               .signal = static_cast<std::uint8_t>(StopSignals::received()),
               .is_save_due = is_save_due,
               .is_save_urgent = is_save_needed || interval == 0s,
               .is_storing = adapter_.is_storing(),
               .is_snapshot_due = is_snapshot_due,
               .is_settled = is_settled,
               .has_failed = session_->checkpoints->has_failed()});
  std::vector<LoopVote> all;
  std::vector<std::string> requests;
  for (const std::string& text : session_->checkpoints->peers().gather(
           std::string(own.begin(), own.end()) + session_->requests.encode_pending())) {
    LoopVoteBytes bytes{};
    text.copy(bytes.data(), bytes.size());
    requests.push_back(text.substr(bytes.size()));
    all.push_back(std::bit_cast<LoopVote>(bytes));
  }
  session_->requests.pool(requests);
  std::vector<recovery::StepVote> votes;
  const bool is_storing = std::ranges::any_of(all, &LoopVote::is_storing);
  for (const LoopVote& vote : all) {
    if (vote.place != all[0].place) {
      const bool is_first = all[0].place == kAfterEpoch;
      const std::size_t rank = votes.size();
      fail(ErrorKind::kMismatch, "rank ", is_first ? 0 : rank, " has ended its epoch, but rank ",
           is_first ? rank : 0, " has more batches. Give all ranks the same number");
    }
    votes.push_back({.signal = vote.signal,
                     .is_save_due = (is_storing ? vote.is_save_urgent : vote.is_save_due) ||
                                    session_->requests.is_due(),
                     .is_accumulating = !vote.is_settled,
                     .is_snapshot_due = vote.is_snapshot_due});
  }
  // The wait throws the failure now, and not at the next save.
  if (std::ranges::any_of(all, &LoopVote::has_failed)) session_->checkpoints->wait();
  return votes;
}

void EpochLoop::follow(const std::vector<recovery::StepVote>& votes, bool inside, bool is_final) {
  const int rank = session_->checkpoints->peers().rank();
  const recovery::StepDecision decision = decide_step(votes, rank, false);
  is_owed_ = decision.is_save_deferred;
  has_checkpoint_ |= decision.save;
  if (decision.stop_signal != 0) {
    const auto save_and_wait = [&] {
      save(inside, true);
      return rank == 0 ? concat("epoch ", epoch_, inside ? concat(", batch ", batches_) : "") : "";
    };
    session_->stop(decision.stop_signal, save_and_wait, [this] { close(); });
  }
  if (decision.save) save(inside, is_final);
  if (decision.snapshot) session_->take_snapshot(all_batches_, with_position(inside));
  if (decision.snapshot && !inside) session_->checkpoints->keep_snapshot();
}

void EpochLoop::save(bool inside, bool waits) {
  const bool is_requested = session_->requests.is_due();
  const auto store = [&] {
    for (int attempt = 0; attempt < kMaxAttemptsToSave; ++attempt) {
      session_->save(all_batches_, with_position(inside));
      if (!waits && !is_requested) return;
      session_->checkpoints->wait();
      if (session_->checkpoints->is_last_committed()) return;
    }
    fail(ErrorKind::kSystem, "the checkpoint of step ", all_batches_, " was dropped ",
         kMaxAttemptsToSave, " times in a row");
  };
  is_requested ? session_->requests.carry_out(all_batches_, store) : store();
  saved_batches_ = all_batches_;
  session_->note_all_saved();
}

void EpochLoop::close() {
  const bool is_left = is_running_ && !is_over_ && !is_cut_short_;
  if (is_left && session_->checkpoints && session_->checkpoints->peers().rank() == 0) {
    session_->note_unsaved(concat("epoch ", epoch_, pass_ < 0 ? "" : concat(", batch ", batches_)),
                           saved_batches_,
                           "In place of break, give job.batches max_steps, or call job.stop(). "
                           "Both save first, unless a break follows");
  }
  forbid_replacement(false);
  session_->close_checkpoints();
  if (std::exchange(is_accounting_, false)) telemetry::own_time_accounting().leave_loop();
  session_->end();
  adapter_ = {};  // Breaks a cycle: Python's adapter refers to the owner of this object.
  is_over_ = is_closed_ = true;
}

}  // namespace convoy::train
