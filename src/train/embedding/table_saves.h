#pragma once

// The servers' tables as a part of the checkpoints of `job.epochs` and `job.batches`.
//
// While all trainers stand still, the servers save into the folder "tables". The trainers' own
// checkpoint follows and names that save, so a crash between the two leaves only a save that
// nothing names.

#include "train/state/captured.h"
#include "train/state/save_policy.h"

namespace convoy::train {

/// The front for a loop that is about to start. All trainers call it together.
StateAdapter with_tables(StateAdapter adapter, const SavePolicy& policy);

/// Whether such a front is in use by a loop that saves.
bool is_saving_loop_running();

}  // namespace convoy::train
