#include "membership/coordinator.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.h"

namespace convoy::membership {
namespace {

constexpr Duration kNoticeInterval = 1s;
constexpr Duration kReconnectTime = 2s;  // In which nodes find an embedded store that is back.
constexpr int kUsageError = 2;

// Whatever ends generations, the leader starts at most 10 a second after a burst. It starts only
// one a second if they repeat the last roster and count as no restart, since those have changed
// nothing.
constexpr Duration kGenerationBurst = 5s;
constexpr Duration kCostOfAGeneration = 100ms;
constexpr Duration kCostOfARepeat = 1s;

bool has_same_workers(const Member& a, const Member& b) {
  return a.id == b.id && a.workers == b.workers;
}

bool is_evicted(const JobState& state, const std::string& id) {
  return std::ranges::count(state.evictions, id, &Eviction::id) != 0;
}

/// Whether the record refers to the state's generation.
bool is_current(const NodeRecord& node, const JobState& state) {
  return node.generation == state.generation && node.run == state.run;
}

std::string disagreement(const Terms& node, const JobState& state) {
  std::vector<std::string> items;
  const auto compare = [&](const char* what, const std::string& its, const std::string& ours) {
    if (its != ours) items.push_back(concat(what, " '", its, "', but the job has '", ours, '\''));
  };
  compare("job id", node.job_id, state.terms.job_id);
  compare("mode", node.mode, state.terms.mode);
  if (node.nodes != state.terms.nodes) {
    compare("node count", to_string(node.nodes), to_string(state.nodes));
  }
  return join(items, ", and ");
}

/// A node that has been in this job agreed with it, whatever `convoy scale` has done since.
bool agrees(const NodeRecord& node, const JobState& state) {
  return node.terms == state.terms || node.last_roster.run == state.run ||
         disagreement(node.terms, state).empty();
}

bool is_welcome(const NodeRecord& node, const JobState& state) {
  return node.leaving_with < 0 && agrees(node, state) && !is_evicted(state, node.member.id);
}

/// Whether the node is about to be ready, or to turn out unhealthy.
bool is_on_its_way(const NodeRecord& node, const JobState& state) {
  const bool has_answered = node.activity == Activity::kUnhealthy ||
                            (node.activity == Activity::kReady && node.prepared_late);
  return is_welcome(node, state) && !(is_current(node, state) && has_answered);
}

void evict_mismatched_nodes(JobState& state, const Inbox& inbox) {
  std::erase_if(state.evictions, [&](const Eviction& eviction) {
    return !inbox.nodes.contains(eviction.id) && rank_in(state.roster, eviction.id) < 0;
  });
  for (const auto& [id, node] : inbox.nodes) {
    if (agrees(node, state) || is_evicted(state, id)) continue;
    state.evictions.push_back(
        {id, concat(label(node.member), " has ", disagreement(node.terms, state)), kUsageError});
  }
}

/// What the nodes remember of the latest roster, if any does.
const LastRoster* latest_known_roster(const Inbox& inbox) {
  const LastRoster* latest = nullptr;
  for (const auto& [id, node] : inbox.nodes) {
    if (node.last_roster.generation > (latest != nullptr ? latest->generation : 0))
      latest = &node.last_roster;
  }
  return latest;
}

/// A live job continues with as few as one node.
NodeRange range_of(const JobState& state) {
  return {state.is_live ? 1 : state.nodes.min, state.nodes.max};
}

void apply_command(const Command& command, JobState& state, const Inbox& inbox) {
  if (command.run != state.run || state.phase == Phase::kFinished) return;
  if (command.kind == Command::Kind::kScale) {
    state.nodes = command.nodes;
  } else if (command.kind == Command::Kind::kStop) {
    finish(state, 0, "the job was stopped by `convoy stop`");
    announce(state, state.reason);
  } else if (const auto node = inbox.nodes.find(command.node_id);
             node != inbox.nodes.end() && !is_evicted(state, command.node_id)) {
    state.evictions.push_back({command.node_id, label(node->second.member) + " was drained", 0});
  }
}

}  // namespace

struct Coordinator::Round {
  JobState& state;
  const Inbox& inbox;
  bool trust_absence;
  Alarm& alarm;

  [[nodiscard]] const NodeRecord* record_of(const Member& member) const {
    const auto found = inbox.nodes.find(member.id);
    return found == inbox.nodes.end() ? nullptr : &found->second;
  }

  /// Returns the members' records that refer to this generation.
  [[nodiscard]] std::vector<const NodeRecord*> reports() const {
    std::vector<const NodeRecord*> nodes;
    for (const Member& member : state.roster) {
      const NodeRecord* node = record_of(member);
      if (node != nullptr && is_current(*node, state)) nodes.push_back(node);
    }
    return nodes;
  }

  [[nodiscard]] std::optional<std::string> reason_to_regroup() const {
    std::optional<std::string> reason;
    for (const NodeRecord* node : reports()) reason = std::max(reason, node->regroup_reason);
    return reason;
  }

  void note_failures() const {
    for (const NodeRecord* node : reports()) {
      if (state.is_live) state.restarts = std::max(state.restarts, node->last_roster.restarts);
      if (node->failure && (!state.failure || outranks(*node->failure, *state.failure))) {
        state.failure = node->failure;
      }
    }
  }
};

Coordinator::Coordinator(std::string id, Revision term, Terms terms, const Policy& policy)
    : id_(std::move(id)),
      term_(term),
      terms_(std::move(terms)),
      policy_(policy),
      generation_limit_(kGenerationBurst) {}

JobState Coordinator::decide(const JobState* current, const Inbox& inbox, bool trust_absence,
                             Alarm& alarm) {
  const bool goes_on = current != nullptr && !is_abandoned(*current, inbox, trust_absence);
  JobState state = goes_on ? *current : new_run(current);
  if (!goes_on) run_since_ = alarm.now();
  Round round{state, inbox, trust_absence, alarm};
  if (state.phase == Phase::kFinished) return state;
  // The state's members may all be gone for good, and then its terms must not evict new nodes.
  if (!trust_absence && is_abandoned(state, inbox, true)) return state;

  if (trust_absence || state.roster.empty()) evict_mismatched_nodes(state, inbox);
  for (const auto& [name, command] : inbox.commands) apply_command(command, state, inbox);

  // One decision may pass through several phases, but a new roster has to be seen first.
  for (const Phase phase : {Phase::kRunning, Phase::kStopping, Phase::kForming}) {
    if (state.phase != phase) continue;
    if (auto stage = std::tuple(state.run, state.generation, phase); stage != stage_) {
      // Nodes that have settled while the old roster ran need not settle again.
      if (phase == Phase::kRunning || state.run != std::get<0>(stage_)) {
        done_.clear();
        count_ = -1;
        running_since_ = alarm.now();
      }
      stage_ = std::move(stage);
      short_since_.reset();
      next_notice_ = alarm.now() + kNoticeInterval;
    }
    if (phase == Phase::kRunning) watch_running(round);
    if (phase == Phase::kStopping) decide_on_stop(round);
    if (phase == Phase::kForming) form(round);
  }
  return state;
}

/// Whether the state is all that is left of an earlier use of the job id.
bool Coordinator::is_abandoned(const JobState& state, const Inbox& inbox, bool trust) const {
  const bool has_run = !state.roster.empty() && state.phase != Phase::kFinished;
  if (has_run ? !trust : state.run == own_run_ && state.phase != Phase::kFinished) return false;
  return std::ranges::none_of(inbox.nodes, [&](const auto& entry) {
    const NodeRecord& node = entry.second;
    return node.run == state.run && (!has_run || node.last_roster.run == state.run ||
                                     rank_in(state.roster, entry.first) >= 0 ||
                                     std::ranges::count(state.spares, entry.first) != 0);
  });
}

JobState Coordinator::new_run(const JobState* old) {
  own_run_ = concat(id_, '-', term_, '-', ++runs_begun_);
  return {.run = own_run_,
          .terms = terms_,
          .nodes = terms_.nodes,
          .max_restarts = policy_.max_restarts,
          .generation = old != nullptr ? old->generation : 0,
          .reason = "the job started"};
}

Losses Coordinator::find_losses(Round& round) {
  JobState& state = round.state;
  Losses losses;
  for (const Member& member : state.roster) {
    const NodeRecord* node = round.record_of(member);
    if (node != nullptr && is_current(*node, state) && node->activity == Activity::kDone) {
      done_.insert(member.id);
    }
    // No other node would know that the leader's workers had finished, so the leader records that
    // at once, before it can be lost.
    const bool has_finished =
        done_.contains(member.id) && member.servers == 0 && state.phase == Phase::kRunning;
    if (node != nullptr && node->leaving_with < 0 && (member.id != id_ || !has_finished)) continue;
    if (std::ranges::count(state.completed, member.id) != 0 || is_evicted(state, member.id))
      continue;
    if (has_finished) {
      state.completed.push_back(member.id);
    } else if (node != nullptr) {
      losses.texts.push_back(label(member) + " left");
      losses.exit_code = std::max(node->leaving_with, 1);
    } else if (round.trust_absence) {
      losses.texts.push_back(label(member) + " was lost");
      losses.is_sudden = true;
    } else {
      losses.doubtful = true;
    }
  }
  return losses;
}

void Coordinator::watch_running(Round& round) {
  JobState& state = round.state;
  const Losses losses = find_losses(round);
  round.note_failures();
  done_.insert(state.completed.begin(), state.completed.end());
  const auto drained = std::ranges::find_if(state.evictions, [&](const Eviction& eviction) {
    return rank_in(state.roster, eviction.id) >= 0;
  });

  state.is_ending |= state.is_live && !done_.empty();
  const bool is_harmless = state.is_live && state.failure && state.failure->consequence.empty();

  if (state.failure && (losses.texts.empty() || (!state.failure->bystander && !is_harmless))) {
    enter(state, Phase::kStopping, state.failure->summary);
  } else if (!losses.texts.empty()) {
    state.failure.reset();
    const std::string reason = join(losses.texts, ", ");
    if (!policy_.outlives_a_node(state.is_live)) return fail_job(state, losses.exit_code, reason);
    enter(state, Phase::kStopping, reason);
    state.has_lost_a_node = losses.is_sudden;
  } else if (const std::optional<std::string> reason = round.reason_to_regroup()) {
    enter(state, Phase::kStopping, *reason);
  } else if (done_.size() == state.roster.size()) {
    finish(state, 0, "all workers have succeeded");
  } else if (drained != state.evictions.end()) {
    enter(state, Phase::kStopping, drained->reason);
  } else if (const int size = static_cast<int>(state.roster.size());
             size > state.nodes.max || size < range_of(state).min) {
    enter(state, Phase::kStopping, "the node count was set to " + to_string(state.nodes));
  } else if (!state.is_live &&
             std::ranges::count(round.reports(), true, &NodeRecord::is_in_loop) == size) {
    state.is_live = true;
    enter(state, Phase::kStopping, "");
  } else if (done_.empty() && !losses.doubtful) {  // A job that is ending does not grow.
    list_spares(round);
    consider_growing(round);
  }
}

void Coordinator::list_spares(Round& round) {
  JobState& state = round.state;
  state.spares.clear();
  if (round.inbox.nodes.size() == state.roster.size()) return;
  std::set<std::string> others;
  for (const auto& [id, node] : round.inbox.nodes) {
    if (agrees(node, state) && !is_evicted(state, id)) others.insert(id);
  }
  for (const Member& member : state.roster) others.erase(member.id);
  state.spares.assign(others.begin(), others.end());
}

void Coordinator::consider_growing(Round& round) {
  const int size = static_cast<int>(round.state.roster.size());
  int count = size;
  if (size < round.state.nodes.max && std::cmp_greater(round.inbox.nodes.size(), size)) {
    int last_count = 0;
    count = static_cast<int>(plan_next_roster(round, true, last_count).roster.size());
  }
  if (may_start(round, count, size) && count > size) {
    enter(round.state, Phase::kStopping, counted(count - size, "node") + " joined");
  }
}

void Coordinator::decide_on_stop(Round& round) {
  JobState& state = round.state;
  // Workers that die while a planned stop is spreading have not failed.
  if (state.failure || state.is_live) round.note_failures();
  const Losses losses = find_losses(round);
  const bool all_stopped = std::ranges::all_of(state.roster, [&](const Member& member) {
    const NodeRecord* node = round.record_of(member);
    return node == nullptr || (is_current(*node, state) && node->activity <= Activity::kUnhealthy);
  });
  if (!all_stopped || losses.doubtful) return;
  if (decide_after_stop(state, losses, policy_))
    start_no_sooner_ = running_since_ + kShortestRelaunch;
}

RosterPlan Coordinator::plan_next_roster(const Round& round, bool with_members,
                                         int& last_count) const {
  const JobState& state = round.state;
  std::vector<const NodeRecord*> candidates;
  const LastRoster* latest = state.roster.empty() ? latest_known_roster(round.inbox) : nullptr;
  for (const auto& [id, node] : round.inbox.nodes) {
    const bool ready = node.activity == Activity::kReady && (with_members || node.prepared_late);
    if ((ready || (with_members && node.activity == Activity::kRunning)) &&
        is_current(node, state) && is_welcome(node, state)) {
      candidates.push_back(&node);
    }
  }

  std::vector<std::string> previous;
  std::ranges::transform(state.roster, std::back_inserter(previous), &Member::id);
  if (latest != nullptr) {  // The store has lost the roster; the nodes have not.
    previous.resize(std::clamp(latest->roster_size, 0, 1 << 16));
    for (const NodeRecord* node : candidates) {
      const auto rank = static_cast<std::size_t>(node->last_roster.rank);
      if (node->last_roster.generation == latest->generation && rank < previous.size()) {
        previous[rank] = node->member.id;
      }
    }
  }
  last_count = previous.empty() ? policy_.expected_nodes : static_cast<int>(previous.size());
  return plan_roster(previous, std::move(candidates), state.nodes, policy_.sort_by_address);
}

bool Coordinator::may_start(Round& round, int count, int last_count) {
  if (count != std::exchange(count_, count)) count_since_ = round.alarm.now();
  const Start start = when_to_start(count, range_of(round.state), last_count);
  return start == Start::kAtOnce ||
         (start == Start::kWhenSettled && round.alarm.reached(count_since_ + policy_.settle_time));
}

/// In a store that has lost the job's keys, takes them from the nodes. Returns whether the members
/// of the last roster have had their chance to come back.
bool Coordinator::recover_from_nodes(Round& round) {
  JobState& state = round.state;
  const LastRoster* latest = latest_known_roster(round.inbox);
  if (latest == nullptr) return true;
  state.restarts = std::max(state.restarts, latest->restarts);
  if (state.nodes == state.terms.nodes) state.nodes = latest->nodes;
  int back = 0;
  for (const auto& [id, node] : round.inbox.nodes) {
    const bool was_member =
        node.last_roster.generation == latest->generation && node.last_roster.rank >= 0;
    if (was_member && is_on_its_way(node, state)) return false;
    if (was_member || node.hosts_store) ++back;
  }
  return back >= latest->roster_size || round.alarm.reached(run_since_ + policy_.lease);
}

void Coordinator::form(Round& round) {
  JobState& state = round.state;
  const bool is_first = state.roster.empty();
  if (!round.alarm.reached(start_no_sooner_) || (is_first && !recover_from_nodes(round))) return;
  if (!round.alarm.reached(generation_limit_.allowed_at())) {
    state.waiting =
        "the job has regrouped many times within seconds, so it now regroups more slowly";
    return;
  }
  // A survivor that is still checking its health must not lose its rank to a spare.
  if (std::ranges::any_of(round.reports(), [&](auto* node) { return is_on_its_way(*node, state); }))
    return;

  int last_count = 0;
  const RosterPlan roster_plan = plan_next_roster(round, false, last_count);
  const int count = static_cast<int>(roster_plan.roster.size());
  if (state.is_live) last_count = count;  // Training waits for no newcomer.
  if (!state.is_live && count >= state.nodes.min && count < state.nodes.max) {
    const bool may_be_a_comeback =
        is_first && count != last_count && round.inbox.nodes.at(id_).hosts_store;
    if (may_be_a_comeback && !round.alarm.reached(run_since_ + kReconnectTime)) return;
    if (std::ranges::any_of(round.inbox.nodes,
                            [&](auto& entry) { return is_on_its_way(entry.second, state); }))
      return;
  }

  if (may_start(round, count, last_count)) {
    start_generation(round, roster_plan);
  } else if (count >= state.nodes.min) {
    short_since_.reset();
    tell_waiting(round, concat(counted(count, "node"), " ready; starting unless more join within ",
                               seconds_text(policy_.settle_time)));
  } else {
    const auto missing =
        concat(counted(state.nodes.min - count, "more node"), " (", count, " of ", state.nodes.min,
               " ready)", roster_plan.objection.empty() ? "" : "; ", roster_plan.objection);
    if (!short_since_) short_since_ = round.alarm.now();
    if (!round.alarm.reached(*short_since_ + policy_.join_timeout)) {
      return tell_waiting(round, "waiting for " + missing);
    }
    fail_job(
        state, 1,
        concat("gave up after ", seconds_text(policy_.join_timeout), " of waiting for ", missing));
  }
}

void Coordinator::start_generation(Round& round, const RosterPlan& roster_plan) {
  JobState& state = round.state;
  std::vector<Member> roster;
  std::ranges::transform(roster_plan.roster, std::back_inserter(roster), &NodeRecord::member);
  const bool is_restart = std::exchange(restarts_at_last_start_, state.restarts) != state.restarts;
  const bool is_repeat = !is_restart && std::ranges::equal(roster, state.roster, has_same_workers);
  generation_limit_.charge(is_repeat ? kCostOfARepeat : kCostOfAGeneration, round.alarm.now());

  for (const auto& [id, node] : round.inbox.nodes)
    state.generation = std::max(state.generation, node.highest_generation);
  ++state.generation;
  state.roster = std::move(roster);
  state.completed.clear();
  list_spares(round);
  enter(state, Phase::kRunning, state.reason);
  if (!state.is_live &&
      std::ranges::all_of(state.roster, [](const Member& member) { return member.workers == 0; })) {
    fail_job(state, kUsageError, "no node starts a trainer");
  }
}

/// Every state change goes to every node, so the text changes at most once a second as nodes join.
void Coordinator::tell_waiting(Round& round, const std::string& text) {
  if (text == round.state.waiting || !round.alarm.reached(next_notice_)) return;
  round.state.waiting = text;
  next_notice_ = round.alarm.now() + kNoticeInterval;
}

}  // namespace convoy::membership
