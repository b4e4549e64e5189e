#include "telemetry/time_accounting.h"

#include <algorithm>
#include <exception>

#include "telemetry/progress.h"

namespace convoy::telemetry {
namespace {

/// Bounds the retries of `read`: a worker that is killed or stopped while writing never finishes.
constexpr int kMostReadings = 1000;

thread_local TimeAccounting* thread_accounting = nullptr;

void bring_up_to(double now, TimeAccounting::Totals& totals) {
  if (totals.begun_at > 0) totals.open[totals.use] += std::max(now - totals.since, 0.0);
  totals.since = now;
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

/// Guards a write: accounts for the time so far, and makes a concurrent `read` by the launcher
/// retry.
class TimeAccounting::Entry {
 public:
  explicit Entry(TimeAccounting& accounting)
      : sequence_(accounting.sequence_), number_(sequence_.load(std::memory_order_relaxed) | 1) {
    sequence_.exchange(number_, std::memory_order_acq_rel);
    bring_up_to(steady_seconds(), accounting.totals_);
  }
  ~Entry() { sequence_.store(number_ + 1, std::memory_order_release); }

 private:
  std::atomic<std::uint32_t>& sequence_;
  std::uint32_t number_;
};

void TimeAccounting::settle(bool is_step) {
  const auto& open = totals_.open.seconds;
  const auto most = std::ranges::max_element(open) - open.begin();
  const std::uint64_t stretch =
      static_cast<std::uint64_t>(totals_.open.total() * 1e6) * kUses + most;
  // The script's own time between steps, as for an evaluation, is no pause.
  const bool counts = is_step || static_cast<TimeUse>(most) != TimeUse::kTraining;
  if (totals_.is_in_loop && counts && stretch > longest_.load(std::memory_order_relaxed))
    longest_.store(stretch, std::memory_order_relaxed);
  totals_.settled.add(totals_.open);
  totals_.open = {};
  totals_.use = TimeUse::kTraining;
}

void TimeAccounting::begin_step(std::int64_t loop, std::int64_t step, bool is_counted) {
  const Entry entry(*this);
  if (totals_.begun_at == 0) totals_.begun_at = totals_.since;
  thread_accounting = this;
  settle(false);
  totals_.loop = loop;
  totals_.step = step;
  totals_.is_in_loop = true;
  totals_.is_counted = is_counted;
}

void TimeAccounting::finish_step() {
  const Entry entry(*this);
  settle(true);
  ++totals_.step;
  ++totals_.steps;
}

void TimeAccounting::note_update(const void* optimizer) {
  // Another optimizer becomes the counted one if it updates twice before the counted one updates
  // again.
  if (counted_optimizer_ == nullptr || optimizer == other_optimizer_)
    counted_optimizer_ = optimizer;
  if (optimizer != counted_optimizer_) {
    if (other_optimizer_ == nullptr) other_optimizer_ = optimizer;
    return;
  }
  other_optimizer_ = nullptr;
  if (!totals_.is_in_loop) begin_step(kOwnLoop, totals_.step, false);
  if (!totals_.is_counted) finish_step();
}

void TimeAccounting::note_restore(std::int64_t step) {
  if (totals_.begun_at == 0) totals_.step = step;
}

void TimeAccounting::recover(bool is_step_lost) {
  if (!totals_.is_in_loop) return;
  const Entry entry(*this);
  TimeSplit& open = totals_.open;
  open.move(TimeUse::kCommunication, TimeUse::kRecovery, open[TimeUse::kCommunication]);
  if (is_step_lost) {
    for (const TimeUse use : {TimeUse::kTraining, TimeUse::kData})
      open.move(use, TimeUse::kRedone, open[use]);
  }
  totals_.use = TimeUse::kRecovery;
}

void TimeAccounting::leave_loop() {
  const Entry entry(*this);
  settle(false);
  totals_.is_in_loop = false;
}

TimeUse TimeAccounting::switch_to(TimeUse use) {
  const TimeUse before = totals_.use;
  if (totals_.begun_at == 0 || before == use || before == TimeUse::kRecovery) return before;
  const Entry entry(*this);
  totals_.use = use;
  return before;
}

double TimeAccounting::busy() {
  const Entry entry(*this);
  return totals_.settled.busy() + totals_.open.busy();
}

TimeAccounting::Totals TimeAccounting::read() const {
  Totals totals{};
  for (int reading = 0; reading < kMostReadings; ++reading) {
    const std::uint32_t edition = sequence_.load(std::memory_order_acquire);
    totals = totals_;
    if (sequence_.fetch_add(0, std::memory_order_acq_rel) == edition && edition % 2 == 0) break;
  }
  if (static_cast<std::size_t>(totals.use) >= kUses) totals.use = TimeUse::kTraining;
  bring_up_to(steady_seconds(), totals);
  return totals;
}

TimeAccounting::Interval TimeAccounting::take_longest() {
  const std::uint64_t stretch = longest_.exchange(0, std::memory_order_relaxed);
  const std::uint64_t microseconds = stretch / kUses;
  return {static_cast<double>(microseconds) / 1e6, static_cast<TimeUse>(stretch % kUses)};
}

TimeScope::TimeScope(TimeUse use)
    : before_(own_time_accounting().switch_to(use)),
      exceptions_before_(std::uncaught_exceptions()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has made the page.
TimeScope::~TimeScope() {
  if (own_time_accounting().switch_to(before_) == TimeUse::kCommunication &&
      std::uncaught_exceptions() > exceptions_before_) {
    own_time_accounting().recover(true);
  }
}

CommunicationScope::CommunicationScope() {
  if (thread_accounting == nullptr || thread_accounting->use() != TimeUse::kTraining) return;
  accounting_ = thread_accounting;
  accounting_->switch_to(TimeUse::kCommunication);
}

CommunicationScope::~CommunicationScope() {
  if (accounting_ != nullptr) accounting_->switch_to(TimeUse::kTraining);
}

TimeAccounting& own_time_accounting() { return own_progress().accounting; }

}  // namespace convoy::telemetry
