#include "recovery/recovery_plan.h"

#include <algorithm>
#include <map>

#include "base/check.h"

namespace convoy::recovery {

RecoveryPlan plan_recovery(std::span<const ReplicaReport> reports, int rank) {
  using Action = RecoveryPlan::Action;
  CONVOY_CHECK(rank >= 0 && rank < std::ssize(reports));
  const auto [first, last] = std::ranges::minmax(reports, {}, &ReplicaReport::loop);
  if (reports[rank].loop < last.loop) return {Action::kSkipLoop};
  if (first.loop < last.loop) return {Action::kWait};

  const auto best_by = [&](const auto& merit) {
    return static_cast<int>(std::ranges::max_element(reports, {}, merit) - reports.begin());
  };
  std::map<std::pair<std::int64_t, std::uint64_t>, int> copies;
  for (const ReplicaReport& report : reports) ++copies[{report.step, report.checksum}];
  const int source = best_by([&](const ReplicaReport& report) {
    return std::pair(report.step, copies[{report.step, report.checksum}]);
  });
  const ReplicaReport& newest = reports[source];
  if (newest.step < 0) {
    const int loader = best_by(&ReplicaReport::has_earlier_loops);
    return {Action::kLoad, loader, loader};
  }

  // The saver stays the same for as long as it keeps up, since its snapshots' memory is ready.
  RecoveryPlan plan{Action::kTransfer, source, source};
  for (int other = 0; other < std::ssize(reports); ++other) {
    const ReplicaReport& report = reports[other];
    const bool keeps_up = report.step == newest.step;
    plan.receivers.push_back(!keeps_up || report.checksum != newest.checksum);
    if (keeps_up && plan.receivers.back()) plan.drifted.push_back(other);
    if (keeps_up && report.is_saver) plan.saver = other;
  }
  return plan;
}

}  // namespace convoy::recovery
