#include "launch/record/time_sheet.h"

#include <algorithm>
#include <utility>

namespace convoy::launch {
namespace {

using events::Use;

constexpr double kShortestPause = 1;
constexpr double kStepsInAPause = 5;
constexpr std::int64_t kStepsToKnowTheirLength = 5;

}  // namespace

Use TimeSheet::use_before_steps() const {
  return has_stepped_ && idle_use_ == Use::kRecovery ? Use::kRecovery : Use::kStartUp;
}

void TimeSheet::book(Use use, double until) {
  if (until <= at_) return;
  spent_[use] += until - at_;
  if (use == Use::kTraining && !has_stepped_) guessed_ += until - at_;
  at_ = until;
}

void TimeSheet::start(int rank, double now) {
  book(idle_use_, now);
  blank_.rank = rank;
  is_running_ = true;
  started_at_ = now;
  seen_ = {};
}

void TimeSheet::advance(const Books& books, double now) {
  if (!is_running_) return book(idle_use_, now);
  if (books.begun_at == 0) {
    if (!has_stepped_ && now - started_at_ > kPatience) book(Use::kTraining, now);
    return;
  }
  if (std::exchange(seen_.begun_at, books.begun_at) == 0) {
    book(use_before_steps(), std::min(books.begun_at, now));
    if (!std::exchange(has_stepped_, true)) {
      guessed_ -= spent_[Use::kTraining];  // That much is not in a sample yet.
      spent_.move(Use::kTraining, Use::kStartUp, spent_[Use::kTraining]);
    }
  }
  for (std::size_t use = 0; use < events::kUses; ++use) {
    const double total =
        books.settled.seconds[use] + (books.is_in_loop ? 0 : books.open.seconds[use]);
    const double fresh = std::max(total - seen_.settled.seconds[use], 0.0);
    seen_.settled.seconds[use] += fresh;
    spent_.seconds[use] += fresh;
    at_ += fresh;
  }
  blank_.loop = books.loop;
  blank_.step = books.step;
  if (books.steps <= seen_.steps) return;
  blank_.steps += books.steps - std::exchange(seen_.steps, books.steps);
  blank_.usual += books.usual - std::exchange(seen_.usual, books.usual);
}

void TimeSheet::end(const Books& books, double now, bool has_succeeded) {
  advance(books, now);
  if (books.begun_at == 0) {
    const bool has_failed_early = has_library_ && !has_succeeded && now - started_at_ <= kPatience;
    book(has_stepped_ || has_failed_early ? use_before_steps() : Use::kTraining, now);
  } else if (books.is_in_loop && has_succeeded) {
    spent_.add(books.open);
    at_ += books.open.total();
  } else if (books.is_in_loop) {
    // The step that it was in is lost. What is more than a step's work was a hang.
    const double a_step =
        books.settled.busy() / static_cast<double>(std::max<std::int64_t>(books.steps, 1));
    book(Use::kRedone, at_ + std::min(books.open.busy(), a_step));
    book(Use::kRecovery, now);
  }
  is_running_ = false;
  idle_use_ = has_succeeded ? Use::kCommunication : Use::kRecovery;
}

std::optional<TimeSheet::Entry> TimeSheet::take(const Books& books, double now) {
  advance(books, now);
  if (spent_.total() <= 0) return std::nullopt;
  Entry entry{blank_, has_stepped_ ? std::exchange(guessed_, 0) : 0};
  entry.sample.time = at_;
  entry.sample.spent = std::exchange(spent_, {});
  blank_.steps = 0;
  blank_.usual = 0;
  return entry;
}

events::Sample TimeSheet::draft(const Books& books, double now) const {
  events::Sample sample = blank_;
  if (is_running_ && books.begun_at == 0)
    sample.spent[use_before_steps()] = std::max(now - at_, 0.0);
  if (is_running_ && books.is_in_loop) sample.spent = books.open;
  sample.time = at_ + sample.spent.total();
  return sample;
}

std::optional<double> pause_in(const events::Ledger::Stretch& stretch,
                               const events::Ledger::Books& books) {
  if (books.steps < kStepsToKnowTheirLength) return std::nullopt;
  const double others = books.settled.total() - books.settled[Use::kRecovery] - stretch.seconds;
  const double a_step = std::max(others, 0.0) / static_cast<double>(books.steps);
  if (stretch.seconds < std::max(kShortestPause + a_step, kStepsInAPause * a_step))
    return std::nullopt;
  return stretch.seconds - a_step;
}

}  // namespace convoy::launch
