#pragma once

// How a trainer joins the parameter servers, meets the other trainers there, and leaves.

#include <convoy/ps_options.h>

#include "train/comm/process_group.h"

namespace convoy::train {

/// Connects to the parameter servers, if this is a trainer of a job that has any. The trainer tells
/// the servers that it has finished when the process exits. If it `saves` checkpoints, a lost
/// server or trainer may be replaced alone.
void join_servers(std::chrono::milliseconds timeout, bool saves);
/// Disconnects. With `has_failed`, the servers do not count this trainer as finished.
void leave_servers(bool has_failed = false);
void run_server(const ps::ServerOptions& options);

/// Runs the trainers' barrier at the servers. Returns false if the job has no servers. Call it
/// before any other collective, since a trainer that is blocked in a collective would hold up the
/// trainers that still have gradients to push.
bool meet_at_servers();

/// Whether this trainer replaces a lost one, and has not yet caught up with the others. Until then
/// it has no process group.
bool is_catching_up();
/// The group that the trainers formed when they last met a replacement, or null. It takes the place
/// of the default group, in which a rank is dead.
GroupPtr regrouped_trainers();

/// Tells the servers where this trainer is, and the launcher whether it could be replaced alone.
void note_epoch_at_servers(std::int64_t loop, std::int64_t epoch);
/// This trainer cannot be replaced alone until its next epoch, or with `for_good` ever again.
void forbid_replacement(bool for_good);

}  // namespace convoy::train
