#pragma once

// What the workers of a live job are told for a roster.

#include "launch/plan/worker_plan.h"
#include "protocol/messages.h"

namespace convoy::launch {

/// The place in the team of each worker that this node has offered. `last` is the state of the
/// generation that it began before, if any.
std::vector<protocol::Assignment> plan_team(const JobSpec& spec, const membership::JobState* last,
                                            const membership::JobState& state, int node_rank);

/// How each of this node's slots is started anew. Such a worker runs the script's set-up alone, so
/// torch's and Paddle's variables make it rank 0 of 1. Convoy's give the rank that it stands for.
std::vector<WorkerPlan> plan_joiners(const JobSpec& spec, const membership::JobState& state,
                                     int node_rank);

}  // namespace convoy::launch
