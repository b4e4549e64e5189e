#include "events/ledger.h"

#include <algorithm>
#include <exception>

#include "events/progress.h"

namespace convoy::events {
namespace {

/// A worker that was killed or stopped inside an entry never ends it.
constexpr int kMostReadings = 1000;

thread_local Ledger* ledger_of_this_thread = nullptr;

void bring_up_to(double now, Ledger::Books& books) {
  if (books.begun_at > 0) books.open[books.use] += std::max(now - books.since, 0.0);
  books.since = now;
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

/// Books the time so far, and has the launcher read again if it looks meanwhile.
class Ledger::Entry {
 public:
  explicit Entry(Ledger& ledger)
      : edition_(ledger.edition_), number_(edition_.load(std::memory_order_relaxed) | 1) {
    edition_.exchange(number_, std::memory_order_acq_rel);
    bring_up_to(steady_seconds(), ledger.books_);
  }
  ~Entry() { edition_.store(number_ + 1, std::memory_order_release); }

 private:
  std::atomic<std::uint32_t>& edition_;
  std::uint32_t number_;
};

void Ledger::settle(bool is_step) {
  const auto& open = books_.open.seconds;
  const auto most = std::ranges::max_element(open) - open.begin();
  const std::uint64_t stretch =
      static_cast<std::uint64_t>(books_.open.total() * 1e6) * kUses + most;
  // The script's own time between steps, as for an evaluation, is no pause.
  const bool counts = is_step || static_cast<Use>(most) != Use::kTraining;
  if (books_.is_in_loop && counts && stretch > longest_.load(std::memory_order_relaxed))
    longest_.store(stretch, std::memory_order_relaxed);
  books_.settled.add(books_.open);
  books_.open = {};
  books_.use = Use::kTraining;
}

void Ledger::begin_step(std::int64_t loop, std::int64_t step, bool is_counted) {
  const Entry entry(*this);
  if (books_.begun_at == 0) books_.begun_at = books_.since;
  ledger_of_this_thread = this;
  settle(false);
  books_.loop = loop;
  books_.step = step;
  books_.is_in_loop = true;
  books_.is_counted = is_counted;
}

void Ledger::finish_step() {
  const Entry entry(*this);
  settle(true);
  ++books_.step;
  ++books_.steps;
}

void Ledger::note_update(const void* optimizer) {
  // One that comes twice before the counted one comes again takes its place.
  if (counted_optimizer_ == nullptr || optimizer == other_optimizer_)
    counted_optimizer_ = optimizer;
  if (optimizer != counted_optimizer_) {
    if (other_optimizer_ == nullptr) other_optimizer_ = optimizer;
    return;
  }
  other_optimizer_ = nullptr;
  if (!books_.is_in_loop) begin_step(kOwnLoop, books_.step, false);
  if (!books_.is_counted) finish_step();
}

void Ledger::note_restore(std::int64_t step) {
  if (books_.begun_at == 0) books_.step = step;
}

void Ledger::recover(bool is_step_lost) {
  if (!books_.is_in_loop) return;
  const Entry entry(*this);
  Split& open = books_.open;
  open.move(Use::kCommunication, Use::kRecovery, open[Use::kCommunication]);
  if (is_step_lost) {
    for (const Use use : {Use::kTraining, Use::kData}) open.move(use, Use::kRedone, open[use]);
  }
  books_.use = Use::kRecovery;
}

void Ledger::leave_loop() {
  const Entry entry(*this);
  settle(false);
  books_.is_in_loop = false;
}

Use Ledger::turn_to(Use use) {
  const Use before = books_.use;
  if (books_.begun_at == 0 || before == use || before == Use::kRecovery) return before;
  const Entry entry(*this);
  books_.use = use;
  return before;
}

double Ledger::busy() {
  const Entry entry(*this);
  return books_.settled.busy() + books_.open.busy();
}

Ledger::Books Ledger::read() const {
  Books books{};
  for (int reading = 0; reading < kMostReadings; ++reading) {
    const std::uint32_t edition = edition_.load(std::memory_order_acquire);
    books = books_;
    if (edition_.fetch_add(0, std::memory_order_acq_rel) == edition && edition % 2 == 0) break;
  }
  if (static_cast<std::size_t>(books.use) >= kUses) books.use = Use::kTraining;
  bring_up_to(steady_seconds(), books);
  return books;
}

Ledger::Stretch Ledger::take_longest() {
  const std::uint64_t stretch = longest_.exchange(0, std::memory_order_relaxed);
  const std::uint64_t microseconds = stretch / kUses;
  return {static_cast<double>(microseconds) / 1e6, static_cast<Use>(stretch % kUses)};
}

Spending::Spending(Use use)
    : before_(own_ledger().turn_to(use)), exceptions_before_(std::uncaught_exceptions()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has made the page.
Spending::~Spending() {
  if (own_ledger().turn_to(before_) == Use::kCommunication &&
      std::uncaught_exceptions() > exceptions_before_) {
    own_ledger().recover(true);
  }
}

Waiting::Waiting() {
  if (ledger_of_this_thread == nullptr || ledger_of_this_thread->use() != Use::kTraining) return;
  ledger_ = ledger_of_this_thread;
  ledger_->turn_to(Use::kCommunication);
}

Waiting::~Waiting() {
  if (ledger_ != nullptr) ledger_->turn_to(Use::kTraining);
}

Ledger& own_ledger() { return own_progress().ledger; }

}  // namespace convoy::events
