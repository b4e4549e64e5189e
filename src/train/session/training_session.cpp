#include "train/session/training_session.h"

#include "base/check.h"
#include "base/system.h"
#include "base/warn_once.h"
#include "telemetry/progress.h"
#include "train/state/position.h"

namespace convoy::train {

TrainingSession::TrainingSession(std::int64_t loop, SavePolicy policy,
                                 std::optional<double> save_interval, at::Device device,
                                 std::shared_ptr<std::string> unsaved)
    : requests(policy),
      loop_(loop),
      policy_(std::move(policy)),
      device_(device),
      unsaved_(std::move(unsaved)),
      budget_(policy_.snapshot_budget) {
  if (save_interval) policy_.interval = save_interval_of(*save_interval);
  if (!policy_.resume_from.empty() && policy_.directory.empty())
    fail_invalid(
        "--resume-from needs a checkpoint directory for the new run. Give --checkpoint-dir");
  if ((policy_.keep_every > 0 || !policy_.keep_best.empty()) && policy_.directory.empty())
    warn_once("keep_every and keep_best have no effect without a checkpoint directory");
}

TrainingSession::Resumed TrainingSession::resume(
    const std::function<std::function<void()>(const Stored&)>& stage) {
  std::int64_t saved_loop = 0;
  std::string position;
  checkpoints->resume_from = policy_.resume_from;
  const checkpoint::Loaded loaded = checkpoints->load({.stage = [&](const Stored* stored) {
    position = stored->manifest().position;
    saved_loop = begins_anew(*stored) ? loop_ : decode_position(position)["loop"];
    return saved_loop == loop_ ? stage(*stored) : std::function<void()>([] {});
  }});
  if (!loaded.id) return {};
  const bool is_first_rank = checkpoints->peers().rank() == 0;
  const std::string source =
      fs::join_path(loaded.origin.empty() ? policy_.directory : loaded.origin, loaded.id->name());
  if (is_imported(decode_position(position))) {
    if (loop_ == 0 && is_first_rank) notify("beginning from the imported checkpoint " + source);
    return {};
  }
  const auto is_own = [this](const std::string& text) {
    Position other = decode_position(text);
    return other["loop"] == loop_ && !is_imported(other);
  };
  if (const auto own = saved_loop > loop_ && restores_when_finished
                           ? checkpoints->find_pinned(is_own)
                           : std::nullopt) {
    checkpoints->load({.stage = [&](const Stored* stored) { return stage(*stored); }}, own);
    if (is_first_rank)
      notify(concat("the script's loop ", loop_, " ended at step ", *own, ", and gets that state"));
  } else if (saved_loop > loop_ && is_first_rank) {
    notify(skip_notice(loop_, saved_loop));
  }
  if (saved_loop == loop_) requests.read(decode_position(position));
  if (!loaded.origin.empty()) requests.begin_new_run();
  // This loop's checkpoints will not name those that an earlier loop keeps.
  if (saved_loop < loop_ && loaded.origin.empty() && is_first_rank) {
    checkpoints->pin_kept(position);
    if (restores_when_finished) checkpoints->pin(*loaded.id);
  }
  using enum Resumed::From;
  return {saved_loop == loop_  ? kThisLoop
          : saved_loop < loop_ ? kEarlierLoop
                               : kLaterLoop,
          loaded.id->step, !loaded.from_memory && loaded.origin.empty(),
          concat(loaded.from_memory ? "the snapshot in memory of " : "", source),
          loaded.origin.empty() ? policy_.directory : loaded.origin};
}

void TrainingSession::begin() {
  signals_.emplace(policy_.signals);
  restart_clock();
}

void TrainingSession::save(std::int64_t step, const StateAdapter& adapter) {
  checkpoints->save(step, adapter, true);
  is_save_owed_ = false;
  restart_clock();
}

bool TrainingSession::is_save_due(Duration interval) {
  is_save_owed_ |= checkpoints && checkpoints->take_dropped();
  is_save_owed_ |= telemetry::own_progress().is_save_asked.exchange(false);
  return is_save_owed_ || Clock::now() - last_save_ >= interval;
}

bool TrainingSession::is_snapshot_due(const std::function<StateAdapter()>& adapter) {
  budget_.note_wait(OverlappedCopy::take_time_waited());
  return checkpoints && budget_.is_due(Clock::now()) && checkpoints->can_take_snapshot(adapter);
}

void TrainingSession::take_snapshot(std::int64_t step, const StateAdapter& adapter) {
  const TimePoint start = Clock::now();
  checkpoints->take_snapshot(step, adapter);
  budget_.note_snapshot(start, Clock::now());
}

void TrainingSession::stop(int signal, const std::function<std::string()>& save,
                           const std::function<void()>& close) {
  CONVOY_CHECK(signals_.has_value());
  signals_->agree_on(signal);
  if (const std::string where = save(); !where.empty())
    notify(concat("saved at ", where, " on ", signal_name(signal)));
  close();
  note_all_saved();
  throw AgreedStop(signal);
}

void TrainingSession::note_unsaved(const std::string& position, std::int64_t saved_step,
                                   const char* remedy) {
  *unsaved_ = concat("warning: the script left its loop at ", position, ", and ",
                     saved_step > 0 ? concat("the last checkpoint is of step ", saved_step)
                                    : "no checkpoint has its steps",
                     ". ", remedy);
}

void TrainingSession::close_checkpoints() {
  if (checkpoints) std::exchange(checkpoints, nullptr)->close();
}

}  // namespace convoy::train
