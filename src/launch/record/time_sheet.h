#pragma once

#include "events/history.h"
#include "events/ledger.h"

namespace convoy::launch {

/// Accounts for every moment of one worker and its replacements: pure code. The ledger tells of the
/// time from a process's first step on, and this of the rest. All times are on the steady clock.
class TimeSheet {
 public:
  using Books = events::Ledger::Books;

  /// After this long without a step, a script is taken to be one that counts none.
  static constexpr double kPatience = 120;

  /// The time that has become final.
  struct Entry {
    events::Sample sample;
    double was_start_up = 0;  ///< Seconds that earlier samples have taken for training.
  };

  TimeSheet(int worker, double since) : blank_{.worker = worker}, at_(since) {}

  /// A process starts. Books are all zero until it has a page.
  void start(int rank, double now);
  /// It has called `convoy.init`, so an early failure without a step has trained nothing.
  void note_library() { has_library_ = true; }
  void end(const Books& books, double now, bool has_succeeded);

  /// Nothing if no time has become final since the last call.
  std::optional<Entry> take(const Books& books, double now);
  /// The time from there to now.
  [[nodiscard]] events::Sample draft(const Books& books, double now) const;

 private:
  void advance(const Books& books, double now);
  void book(events::Use use, double until);
  [[nodiscard]] events::Use use_before_steps() const;

  events::Sample blank_;  ///< The worker and its position.
  events::Split spent_;   ///< Not taken yet. It ends at `at_`.
  double at_;
  events::Use idle_use_ = events::Use::kStartUp;
  bool has_library_ = false;
  bool has_stepped_ = false;
  double guessed_ = 0;

  bool is_running_ = false;
  double started_at_ = 0;
  Books seen_{};
};

/// By how many seconds a stretch is longer than a step, if it is so long as to be a pause.
std::optional<double> pause_in(const events::Ledger::Stretch& stretch,
                               const events::Ledger::Books& books);

}  // namespace convoy::launch
