#pragma once

// What a C++ state dict leaves out: which parameters are frozen, and which an optimizer holds.
// Both are stored by name, beside the state dict's node, as in Python.

#include <convoy/state.h>

#include "checkpoint/json.h"

namespace convoy::train {

void describe_parameters(const State& state, const detail::StateEntry& entry,
                         checkpoint::Json& node);

/// Freezes and unfreezes a module's parameters as `node` says.
void restore_frozen(torch::nn::Module& module, const checkpoint::Json& node);

/// Gives an optimizer the parameter groups that it had gained by the time of the save, if the
/// state's modules have their parameters. Returns how many it has added.
std::size_t add_later_groups(const State& state, torch::optim::Optimizer& optimizer,
                             const checkpoint::Json& node);

}  // namespace convoy::train
