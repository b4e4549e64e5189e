#pragma once

#include "checkpoint/peers.h"
#include "train/comm/process_group.h"

namespace convoy::train {

/// Two links among a group's ranks, which no collective of the user's can get between.
struct CheckpointPeers {
  std::shared_ptr<checkpoint::Peers> callers = std::make_shared<checkpoint::Peers>();
  std::shared_ptr<checkpoint::Peers> writers = std::make_shared<checkpoint::Peers>();
  int neighbours = 1;
};

/// All ranks of the group call it together. It may have any backend.
CheckpointPeers connect_peers(const GroupPtr& group);

}  // namespace convoy::train
