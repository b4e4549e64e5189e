#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "membership/messages.h"
#include "membership/policy.h"
#include "membership/rate_limit.h"
#include "membership/restart_policy.h"
#include "membership/roster_plan.h"

namespace convoy::membership {

/// What the leader reads.
struct Inbox {
  std::unordered_map<std::string, NodeRecord> nodes;  ///< By id.
  std::map<std::string, Command> commands;            ///< By name, which sorts by age.
};

/// The leader's decisions. It keeps only timers and the set of finished nodes in memory, so any
/// node can take over.
class Coordinator {
 public:
  Coordinator(std::string id, Revision term, Terms terms, const Policy& policy);

  /// Returns the state that should follow `current`, which is null in an empty store. The result
  /// reflects all the inbox's commands.
  ///
  /// `trust_absence` is false after an outage of the store, when a missing record need not mean a
  /// missing node.
  JobState decide(const JobState* current, const Inbox& inbox, bool trust_absence, Alarm& alarm);

 private:
  struct Round;

  [[nodiscard]] bool is_abandoned(const JobState& state, const Inbox& inbox, bool trust) const;
  JobState new_run(const JobState* old);
  void watch_running(Round& round);
  static void list_spares(Round& round);
  bool recover_from_nodes(Round& round);
  void consider_growing(Round& round);
  void decide_on_stop(Round& round);
  void form(Round& round);
  void start_generation(Round& round, const RosterPlan& roster_plan);
  Losses find_losses(Round& round);
  RosterPlan plan_next_roster(const Round& round, bool with_members, int& last_count) const;
  bool may_start(Round& round, int count, int last_count);
  void tell_waiting(Round& round, const std::string& text);

  std::string id_;
  Revision term_;
  Terms terms_;
  Policy policy_;
  int runs_begun_ = 0;
  std::string own_run_;
  TimePoint run_since_;
  TimePoint running_since_;
  TimePoint start_no_sooner_;
  RateLimit generation_limit_;
  int restarts_at_last_start_ = 0;

  // These refer to one phase of one generation.
  std::tuple<std::string, std::int64_t, Phase> stage_;
  std::set<std::string> done_;
  int count_ = -1;
  TimePoint count_since_;
  std::optional<TimePoint> short_since_;
  TimePoint next_notice_;
};

}  // namespace convoy::membership
