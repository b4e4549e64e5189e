#include "launch/supervise/lone_replacer.h"

#include <algorithm>

#include "launch/supervise/ended_worker.h"

namespace convoy::launch {

void LoneReplacer::on_message(const Worker& worker, Report& report) {
  if (const auto* offer = report.as<protocol::Replaceable>())
    decisions_.note_offer(worker.plan().label, offer->is_on);
}

void LoneReplacer::review() {
  const auto is_lost = [](const Worker& worker) {
    return worker.has_failed() && worker.plan().role != Role::kPreHook;
  };
  const bool has_any_finished = std::ranges::any_of(context_.workers, [](const Worker& worker) {
    return worker.plan().role == Role::kWorker && worker.has_ended() && !worker.has_failed();
  });
  while (!has_given_up_) {
    const auto lost = std::ranges::find_if(context_.workers, is_lost);
    if (lost == context_.workers.end()) return;
    membership::Failure failure = lost->failure(context_.where);
    WorkerPlan plan = lost->plan();
    has_given_up_ = !decisions_.replaces(plan.label, failure, has_any_finished);
    if (has_given_up_) return plans_.clear();
    ++replacements_;
    context_.recorder.note_failure(failure);
    if (lost->was_killed()) failure.evidence.clear();
    context_.logs.say(LogLevel::kWarning,
                      report_of(failure, "replacing it, while the others go on"));
    clean_up_after(*lost, context_.snapshots);
    context_.workers.erase(lost);
    if (plan.role == Role::kWorker) plan.variables["CONVOY_REPLACES_A_TRAINER"] = "1";
    plans_.push_back(std::move(plan));
  }
}

}  // namespace convoy::launch
