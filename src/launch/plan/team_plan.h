#pragma once

// Computes the assignments and start commands of a live job's workers for a roster.

#include "launch/plan/worker_plan.h"
#include "protocol/messages.h"

namespace convoy::launch {

/// Returns an Assignment for each worker that this node has offered. `last` is the job's state in
/// the previous generation that this node began, if any.
std::vector<protocol::Assignment> plan_team(const JobSpec& spec, const membership::JobState* last,
                                            const membership::JobState& state, int node_rank);

/// Returns how to start a joiner in each of this node's slots. A joiner runs the script's set-up
/// alone, so torch's and Paddle's variables make it rank 0 of 1. Convoy's own variables hold the
/// rank that it stands in for.
std::vector<WorkerPlan> plan_joiners(const JobSpec& spec, const membership::JobState& state,
                                     int node_rank);

}  // namespace convoy::launch
