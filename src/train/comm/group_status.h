#pragma once

// A process group has fixed ranks, but under `job.steps` workers come and go. These functions track
// whether the process groups still connect the workers of the job.

#include <cstdint>
#include <functional>

namespace convoy::train {

enum class GroupStatus : std::uint8_t {
  kUsable,    ///< No `job.steps` is running, and the job has the workers that it started with.
  kInSteps,   ///< A `job.steps` is running, which sums the gradients itself.
  kAlone,     ///< This worker is the whole team, or will get the team's state in a later loop.
  kOutdated,  ///< The team has changed, so no group connects its workers.
};

/// Runs a collective action, and returns false if a worker was lost before the action ended.
using TeamAttempt = std::function<bool(const std::function<void()>&)>;

GroupStatus group_status();
bool has_entered_steps();

/// `group_size` is the default group's size, or 0 in a worker that joined the running job. Only the
/// first call's value is used.
void note_steps_entered(int group_size);
/// Called whenever this worker has linked with a team.
void note_team(std::int64_t generation, int size);
void note_steps_left(bool is_alone, TeamAttempt attempt);

/// Runs collectives that set up an object, if the groups are usable, and returns whether they ran
/// to their end. A worker that is lost between two `job.steps` loops makes it return false instead
/// of throwing, since the next loop can replace that worker.
bool try_on_groups(const std::function<void()>& action);

/// Throws if the status is kOutdated. `who` is the class that was about to communicate.
void refuse_outdated_groups(const char* who);

}  // namespace convoy::train
