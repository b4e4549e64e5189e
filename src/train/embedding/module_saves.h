#pragma once

// What the parameter servers' modules hold outside their tables, such as batch norm's statistics in
// a dense table's module. A script need not track those modules, so the loops' checkpoints add
// these tensors themselves, for each rank.

#include "train/state/captured.h"

namespace convoy::train {

void capture_modules(Captured& captured);

/// Reads the saved tensors, and returns the action that copies them into the modules. A tensor that
/// the checkpoint lacks keeps its value, and a rank that the checkpoint lacks gets rank 0's
/// tensors.
std::function<void()> stage_modules(const Stored& stored);

}  // namespace convoy::train
