#pragma once

// Plain TCP sockets, for threads that block. All are non-blocking descriptors that notice within
// about a minute that the other machine is gone.

#include <convoy/error.h>

#include "base/fd.h"
#include "net/address.h"

namespace convoy::net {

/// A connection could not be made, or has ended. A new one may work, unless it `was_refused`.
class Broken : public Error {
 public:
  explicit Broken(const std::string& reason, bool refused = false)
      : Error(ErrorKind::kPeerLost, reason), was_refused(refused) {}

  bool was_refused;
};

/// Port 0 means any.
Fd listen_tcp(const Endpoint& address);
int port_of(int socket);

/// Empty if nobody waits.
Fd accept_tcp(int listener);

/// Throws Broken.
Fd connect_tcp(const Endpoint& peer, TimePoint deadline);

/// Asks this machine's queues and the network's switches to let other packets go first.
void mark_as_background_traffic(const Fd& socket);

/// Whether one of poll's `events` has come by the deadline. The wait can be interrupted.
bool wait_for_socket(int socket, short events, TimePoint deadline);

}  // namespace convoy::net
