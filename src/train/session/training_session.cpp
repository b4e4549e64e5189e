#include "train/session/training_session.h"

#include "base/check.h"
#include "base/system.h"
#include "train/state/position.h"

namespace convoy::train {

TrainingSession::TrainingSession(std::int64_t loop, SavePolicy policy,
                                 std::optional<double> save_interval, at::Device device)
    : loop_(loop), policy_(std::move(policy)), device_(device), budget_(policy_.snapshot_budget) {
  if (save_interval) policy_.interval = save_interval_of(*save_interval);
}

TrainingSession::Resumed TrainingSession::resume(
    const std::function<std::function<void()>(const Stored&)>& stage) {
  std::int64_t saved_loop = 0;
  const checkpoint::Loaded loaded = checkpoints->load({.stage = [&](const Stored* stored) {
    saved_loop = decode_position(stored->manifest().position)["loop"];
    return saved_loop == loop_ ? stage(*stored) : std::function<void()>([] {});
  }});
  if (!loaded.id) return {};
  if (saved_loop > loop_ && checkpoints->peers().rank() == 0)
    notify(skip_notice(loop_, saved_loop));
  using enum Resumed::From;
  return {saved_loop == loop_  ? kThisLoop
          : saved_loop < loop_ ? kEarlierLoop
                               : kLaterLoop,
          loaded.id->step, loaded.from_memory,
          concat(loaded.from_memory ? "the snapshot in memory of " : "",
                 fs::join_path(policy_.directory, loaded.id->name()))};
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
  throw AgreedStop(signal);
}

void TrainingSession::close_checkpoints() {
  if (checkpoints) std::exchange(checkpoints, nullptr)->close();
}

}  // namespace convoy::train
