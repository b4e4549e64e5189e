#pragma once

#include <atomic>

#include "telemetry/time_uses.h"

namespace convoy::telemetry {

/// Seconds on the clock that a worker shares with its launcher.
double steady_seconds();

/// Where a worker's time has gone since its first step. It lives in the progress page, which the
/// launcher maps too, so an update costs one clock read and survives a SIGKILL.
///
/// Whether a step's time was useful is known only at the step's end. So in a loop the time since
/// the last step boundary is *open*, and only *settled* time is final.
class TimeAccounting {
 public:
  /// For steps that no loop of Convoy's counts. Their numbers may not survive a restart.
  static constexpr std::int64_t kOwnLoop = -1;

  struct Totals {
    double begun_at;  ///< 0 before the first step.
    TimeSplit settled;
    TimeSplit open;
    TimeUse use;  ///< What the time since `since` is being used for.
    double since;
    std::int64_t loop;
    std::int64_t step;   ///< The number of the next step.
    std::int64_t steps;  ///< How many steps this process has finished.
    double usual;  ///< How long the team's median worker would have been busy with those steps.
    bool is_in_loop;
    /// The loop reports each step's end, so an optimizer's update does not end one.
    bool is_counted;
  };
  /// The longest time between two step boundaries, and what most of that time went to.
  struct Interval {
    double seconds = 0;
    TimeUse use = TimeUse::kTraining;
  };

  // For the worker.

  void begin_step(std::int64_t loop, std::int64_t step, bool is_counted);
  void finish_step();
  /// Records an optimizer's update, which ends a step unless the loop counts the steps itself. If
  /// several optimizers take turns, only one of them counts.
  void note_update(const void* optimizer);
  /// Records a checkpoint load, so that the script's own loop counts on from `step`.
  void note_restore(std::int64_t step);
  void add_usual(double seconds) { totals_.usual += seconds; }
  /// Records that the team is broken: open communication time becomes recovery time. With
  /// `is_step_lost`, open training and data time becomes redone time.
  void recover(bool is_step_lost);
  void leave_loop();
  /// Returns the previous use. During recovery it changes nothing, since only a step ends recovery.
  TimeUse switch_to(TimeUse use);
  [[nodiscard]] TimeUse use() const { return totals_.use; }
  [[nodiscard]] std::int64_t step() const { return totals_.step; }
  /// Returns the seconds spent on training and data so far.
  double busy();

  // For the launcher.

  /// Returns a consistent copy of the totals, brought up to the present.
  [[nodiscard]] Totals read() const;
  Interval take_longest();

 private:
  class Entry;
  void settle(bool is_step);

  /// A sequence lock: odd while the worker is writing.
  mutable std::atomic<std::uint32_t> sequence_;
  std::atomic<std::uint64_t> longest_;  ///< Microseconds times kUses, plus the use.
  Totals totals_;
  const void* counted_optimizer_;
  /// The first other optimizer that has updated since the counted one.
  const void* other_optimizer_;
};

/// While it lives, this process's time goes to `use`. If an exception leaves a communication scope,
/// the step counts as lost.
class TimeScope {
 public:
  explicit TimeScope(TimeUse use);
  TimeScope(const TimeScope&) = delete;
  TimeScope& operator=(const TimeScope&) = delete;
  ~TimeScope();

 private:
  TimeUse before_;
  int exceptions_before_;
};

/// While it lives, training time counts as communication. Use it around any wait for other
/// processes. It does nothing inside a TimeScope, or on any thread but the one that runs the steps.
class CommunicationScope {
 public:
  CommunicationScope();
  CommunicationScope(const CommunicationScope&) = delete;
  CommunicationScope& operator=(const CommunicationScope&) = delete;
  ~CommunicationScope();

 private:
  TimeAccounting* accounting_ = nullptr;
};

/// Returns this process's TimeAccounting.
TimeAccounting& own_time_accounting();

}  // namespace convoy::telemetry
