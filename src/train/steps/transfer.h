#pragma once

// A worker's tracked state, sent to those that lack it.

#include "train/state/captured.h"
#include "train/steps/lobby.h"

namespace convoy::train {

/// All ranks call it together. `pack` runs on the donor. Returns the state on the ranks that
/// `needy` names. Between machines it travels on a connection that the job's token authenticates.
std::optional<checkpoint::Image> transfer_state(Lobby& lobby, int donor,
                                                const std::vector<bool>& needy,
                                                const std::function<void(Captured*)>& pack);

}  // namespace convoy::train
