#pragma once

#include "telemetry/history.h"
#include "telemetry/time_accounting.h"

namespace convoy::launch {

/// Accounts for every moment of one worker and its replacements: pure code. The ledger tells of the
/// time from a process's first step on, and this of the rest. All times are on the steady clock.
class SlotAccounting {
 public:
  using Totals = telemetry::TimeAccounting::Totals;

  /// After this long without a step, a script is taken to be one that counts none.
  static constexpr double kPatience = 120;

  /// The time that has become final.
  struct Entry {
    telemetry::Sample sample;
    double was_start_up = 0;  ///< Seconds that earlier samples have taken for training.
  };

  SlotAccounting(int worker, double since) : blank_{.worker = worker}, at_(since) {}

  /// A process starts. Books are all zero until it has a page.
  void start(int rank, double now);
  /// It has called `convoy.init`, so an early failure without a step has trained nothing.
  void note_library() { has_library_ = true; }
  void end(const Totals& totals, double now, bool has_succeeded);

  /// Nothing if no time has become final since the last call.
  std::optional<Entry> take(const Totals& totals, double now);
  /// The time from there to now.
  [[nodiscard]] telemetry::Sample draft(const Totals& totals, double now) const;

 private:
  void advance(const Totals& totals, double now);
  void book(telemetry::TimeUse use, double until);
  [[nodiscard]] telemetry::TimeUse use_before_steps() const;

  telemetry::Sample blank_;     ///< The worker and its position.
  telemetry::TimeSplit spent_;  ///< Not taken yet. It ends at `at_`.
  double at_;
  telemetry::TimeUse idle_use_ = telemetry::TimeUse::kStartUp;
  bool has_library_ = false;
  bool has_stepped_ = false;
  double guessed_ = 0;

  bool is_running_ = false;
  double started_at_ = 0;
  Totals seen_{};
};

/// By how many seconds a stretch is longer than a step, if it is so long as to be a pause.
std::optional<double> pause_in(const telemetry::TimeAccounting::Interval& stretch,
                               const telemetry::TimeAccounting::Totals& totals);

}  // namespace convoy::launch
