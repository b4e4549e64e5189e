#pragma once

// Finds the tensors of a state that its receivers hold already, such as a frozen base model. Those
// need not travel, so a joiner pulls only what training has changed.

#include "train/comm/group_membership.h"
#include "train/state/captured.h"

namespace convoy::train {

/// A tensor of the source's state, whose value every receiver has.
struct UnchangedTensor {
  std::string name;
  std::size_t index = 0;  ///< On a receiver: which tensor of its Captured has that value.
};

/// Lists a receiver's tensors, apart from those that could not be part of a stored state.
void capture_own_tensors(const std::vector<at::Tensor>& tensors, Captured* captured);

/// All ranks call it together. `own` is the whole state on `source`, and on the `receivers`
/// whatever tensors they have, under any names. Tensors match by type, shape and a checksum of all
/// their elements. May throw TeamLost.
std::vector<UnchangedTensor> find_unchanged(GroupMembership& membership, Captured& own, int source,
                                            const std::vector<bool>& receivers);

}  // namespace convoy::train
