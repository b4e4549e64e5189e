#pragma once

#include "checkpoint/peers.h"
#include "train/comm/process_group.h"

namespace convoy::train {

/// Two private communicators among a group's ranks: one for the threads that call `save`, and one
/// for the threads that write. The user's collectives cannot interleave with theirs.
struct CheckpointPeers {
  std::shared_ptr<checkpoint::Peers> callers = std::make_shared<checkpoint::Peers>();
  std::shared_ptr<checkpoint::Peers> writers = std::make_shared<checkpoint::Peers>();
  int neighbours = 1;
};

/// All ranks of the group call it together. It may have any backend.
CheckpointPeers connect_peers(const GroupPtr& group);

}  // namespace convoy::train
