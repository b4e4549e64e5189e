#pragma once

#include "protocol/messages.h"
#include "train/comm/gloo.h"
#include "train/comm/process_group.h"

namespace convoy::train {

/// The torch.distributed objects that a Communicator holds.
struct Connections {
  StorePtr store;
  BackendPtr everyone;
  BackendPtr leaders;  ///< On the first rank of each machine, if there are several machines.
  GroupPtr on_device;  ///< Null until a CUDA tensor has to travel.
};

/// Connects a generation's workers by Gloo. Unlike Gloo's own set-up, this wait can be interrupted.
Connections connect_generation(const protocol::Assignment& assignment,
                               std::chrono::milliseconds timeout);

/// Runs `action`, and turns an error of torch or Gloo into one of the kind kPeerLost or kTimeout.
void translate_network_errors(const std::function<void()>& action);

}  // namespace convoy::train
