#pragma once

// The servers' tables as a part of the checkpoints of `job.epochs` and `job.batches`.
//
// While all trainers wait, the servers fix the contents of a save. They write it into the folder
// "tables" while training goes on. The trainers then store their own checkpoint, which refers to
// that save. So a crash between the two leaves only an unreferenced save.

#include "train/state/captured.h"
#include "train/state/save_policy.h"

namespace convoy::train {

/// Extends the adapter of a loop that is about to start, so that the loop's checkpoints include the
/// tables. All trainers call it together.
StateAdapter with_tables(StateAdapter adapter, const SavePolicy& policy);

/// Whether a job with tables begins from another run's checkpoint, as today's run does from
/// yesterday's. It then has the script's own rates, and starts at its first epoch.
bool begins_new_run(const Stored& stored, const std::string& directory);

/// Whether a loop that saves checkpoints is using an adapter from `with_tables`.
bool is_saving_loop_running();

}  // namespace convoy::train
