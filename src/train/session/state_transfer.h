#pragma once

// A worker's tracked state, sent to those that lack it.

#include "train/comm/group_membership.h"
#include "train/state/captured.h"

namespace convoy::train {

/// All ranks call it together. `pack` runs on the source. Returns the state on the ranks that
/// `receivers` names. Between machines it travels on a connection that the job's token
/// authenticates.
std::optional<checkpoint::Image> transfer_state(GroupMembership& membership, int source,
                                                const std::vector<bool>& receivers,
                                                const std::function<void(Captured*)>& pack);

}  // namespace convoy::train
