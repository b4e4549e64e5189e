#pragma once

#include <atomic>

#include "telemetry/time_uses.h"

namespace convoy::telemetry {

/// Seconds on the clock that a worker shares with its launcher.
double steady_seconds();

/// Where a worker's time has gone since its first step. It lies in the page that the launcher has
/// mapped too, so an entry costs one reading of the clock, and outlives a SIGKILL.
///
/// What a step's time was good for is known only at its end. So in a loop the time since the last
/// boundary of a step is *open*, and only *settled* time is final.
class TimeAccounting {
 public:
  /// For steps that no loop of Convoy's counts. Their numbers may not survive a restart.
  static constexpr std::int64_t kOwnLoop = -1;

  struct Totals {
    double begun_at;  ///< 0 before the first step.
    TimeSplit settled;
    TimeSplit open;
    TimeUse use;  ///< Of the time from `since` on.
    double since;
    std::int64_t loop;
    std::int64_t step;   ///< The number of the next one.
    std::int64_t steps;  ///< How many this process has finished.
    double usual;        ///< How long the team's median worker would have been busy with them.
    bool is_in_loop;
    bool is_counted;  ///< The loop tells of each step's end, so an update does not.
  };
  /// The longest stretch between two boundaries, and what most of it went to.
  struct Interval {
    double seconds = 0;
    TimeUse use = TimeUse::kTraining;
  };

  // For the worker.

  void begin_step(std::int64_t loop, std::int64_t step, bool is_counted);
  void finish_step();
  /// An optimizer's update, which ends a step unless the loop counts them. Of several optimizers
  /// that take turns, one counts.
  void note_update(const void* optimizer);
  /// A checkpoint was loaded, from whose step the script's own loop goes on.
  void note_restore(std::int64_t step);
  void add_usual(double seconds) { totals_.usual += seconds; }
  /// The team is broken, so the open waits were for nothing. With `is_step_lost`, so was the work.
  void recover(bool is_step_lost);
  void leave_loop();
  /// Returns the use before. Recovery is ended only by a step.
  TimeUse switch_to(TimeUse use);
  [[nodiscard]] TimeUse use() const { return totals_.use; }
  [[nodiscard]] std::int64_t step() const { return totals_.step; }
  /// All the time that it has been busy, up to now.
  double busy();

  // For the launcher.

  /// The books as they stand now.
  [[nodiscard]] Totals read() const;
  Interval take_longest();

 private:
  class Entry;
  void settle(bool is_step);

  mutable std::atomic<std::uint32_t> edition_;  ///< Odd during an entry.
  std::atomic<std::uint64_t> longest_;          ///< Microseconds times kUses, plus the use.
  Totals totals_;
  const void* counted_optimizer_;
  const void* other_optimizer_;  ///< The first that has updated since that one.
};

/// While it lives, this process's time goes to `use`. Communication that throws has lost its step.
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

/// While it lives, training time goes to communication. For any wait on other processes: it does
/// nothing on other threads than that of the steps, or inside a TimeScope.
class CommunicationScope {
 public:
  CommunicationScope();
  CommunicationScope(const CommunicationScope&) = delete;
  CommunicationScope& operator=(const CommunicationScope&) = delete;
  ~CommunicationScope();

 private:
  TimeAccounting* accounting_ = nullptr;
};

/// This process's.
TimeAccounting& own_time_accounting();

}  // namespace convoy::telemetry
