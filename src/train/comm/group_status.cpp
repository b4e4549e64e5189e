#include "train/comm/group_status.h"

#include <atomic>
#include <optional>

#include "base/error.h"

namespace convoy::train {
namespace {

/// Autograd's threads read the atomic members. Only the thread that runs the loop writes.
struct TeamHistory {
  std::atomic<GroupStatus> status = GroupStatus::kUsable;
  std::atomic<bool> has_entered_steps = false;
  int group_size = 0;
  std::optional<std::int64_t> first_generation;
  bool has_changed = false;
  TeamAttempt attempt;
};

TeamHistory& team_history() {
  static auto* const history = new TeamHistory();  // Its users may outlive static objects.
  return *history;
}

}  // namespace

GroupStatus group_status() { return team_history().status; }
bool has_entered_steps() { return team_history().has_entered_steps; }

void note_steps_entered(int group_size) {
  TeamHistory& history = team_history();
  if (!history.has_entered_steps.exchange(true)) history.group_size = group_size;
  history.status = GroupStatus::kInSteps;
}

void note_team(std::int64_t generation, int size) {
  TeamHistory& history = team_history();
  if (!history.first_generation) history.first_generation = generation;
  history.has_changed |= generation != history.first_generation || size != history.group_size;
}

void note_steps_left(bool is_alone, TeamAttempt attempt) {
  TeamHistory& history = team_history();
  history.attempt = std::move(attempt);
  history.status = is_alone              ? GroupStatus::kAlone
                   : history.has_changed ? GroupStatus::kOutdated
                                         : GroupStatus::kUsable;
}

bool try_on_groups(const std::function<void()>& action) {
  TeamHistory& history = team_history();
  if (history.status != GroupStatus::kUsable) return false;
  if (!history.has_entered_steps) {
    action();
    return true;
  }
  if (history.attempt(action)) return true;
  history.has_changed = true;
  history.status = GroupStatus::kOutdated;
  return false;
}

void refuse_outdated_groups(const char* who) {
  if (group_status() != GroupStatus::kOutdated) return;
  fail_invalid(who,
               " cannot average gradients: the team of workers changed during job.steps, and "
               "process groups do not follow it. Train this part with job.steps too");
}

}  // namespace convoy::train
