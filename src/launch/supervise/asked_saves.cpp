#include "launch/supervise/asked_saves.h"

#include <algorithm>

#include "base/json.h"

namespace convoy::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SaveAnswer, kind, step, checkpoint, directory)

namespace {

constexpr Duration kBetweenSaveLooks = 100ms;
constexpr std::size_t kMostWaiting = 64;

}  // namespace

std::string SaveAnswer::encode() const { return json_text(*this); }

SaveAnswer SaveAnswer::decode(const std::string& text) {
  return parse_json<SaveAnswer>(text).value_or(SaveAnswer());
}

void AskedSaves::ask(Duration patience, Done done) {
  const bool is_in_own_loop = std::ranges::any_of(workers_, [](const Worker& worker) {
    return worker.progress() != nullptr &&
           worker.progress()->accounting.read().loop == telemetry::TimeAccounting::kOwnLoop;
  });
  if (!has_directory_ || is_in_own_loop) return done({SaveAnswer::Kind::kNoLoopSaves});
  if (waiting_.size() >= kMostWaiting) waiting_.pop_front();
  Waiting& waiting =
      waiting_.emplace_back(Waiting{.begin_by = Clock::now() + patience, .done = std::move(done)});
  for (const Worker& worker : workers_) {
    if (worker.progress() == nullptr) continue;
    const telemetry::TimeAccounting::Totals totals = worker.progress()->accounting.read();
    std::tie(waiting.loop, waiting.step) =
        std::max(std::pair(waiting.loop, waiting.step), std::pair(totals.loop, totals.step));
  }
  poll();
}

/// A worker that starts while the request waits is asked too, since a failure may have lost the
/// save. That is tried once, since the save itself may be what fails.
void AskedSaves::follow(Waiting& waiting) {
  std::size_t still_saving = 0;
  for (const Worker& worker : workers_) {
    telemetry::Progress* page = worker.progress();
    if (page == nullptr || waiting.losses > 1) continue;
    const auto [entry, is_new] = waiting.asked.try_emplace(worker.pid(), page->failed_saves);
    if (is_new) page->is_save_asked = true;
    if (!page->is_save_asked && !worker.has_ended()) waiting.saving.insert(worker.pid());
    waiting.has_failed |= page->failed_saves != entry->second;
    still_saving += worker.has_ended() ? 0 : waiting.saving.count(worker.pid());
  }
  if (still_saving > 0 || waiting.saving.empty()) return;
  waiting.saving.clear();
  waiting.has_failed |= ++waiting.losses > 1;
}

void AskedSaves::poll() {
  waiting_.remove_if([this](Waiting& waiting) {
    follow(waiting);
    const bool is_late =
        Clock::now() >= waiting.begin_by + (waiting.saving.empty() ? 0s : kTimeToStore);
    if (!is_late && !waiting.has_failed) return false;
    const bool was_tried = waiting.has_failed || waiting.losses > 0 || !waiting.saving.empty();
    waiting.done({was_tried ? SaveAnswer::Kind::kFailed : SaveAnswer::Kind::kNotBegun});
    return true;
  });
  if (!waiting_.empty()) timer_.after(kBetweenSaveLooks, [this] { poll(); });
}

void AskedSaves::on_message(const Worker& worker, const Report& report) {
  has_directory_ |= report.is<protocol::SavePolicyChosen>();
  const auto* stored = report.as<protocol::Stored>();
  if (stored == nullptr || worker.progress() == nullptr) return;
  const telemetry::TimeAccounting::Totals now = worker.progress()->accounting.read();
  waiting_.remove_if([&](const Waiting& waiting) {
    // A worker that has restarted since may be at an earlier step than it was asked at.
    const bool is_new =
        now.loop > waiting.loop || stored->steps >= std::min(waiting.step, now.step);
    if (is_new)
      waiting.done(
          {SaveAnswer::Kind::kStored, stored->steps, stored->checkpoint, stored->directory});
    return is_new;
  });
}

}  // namespace convoy::launch
