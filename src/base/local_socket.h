#pragma once

// Unix sockets that carry whole messages and descriptors. Their names are abstract: no file stays
// behind, and only the same network namespace sees them.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/fd.h"

namespace convoy {

inline constexpr std::size_t kMaxLocalMessage = std::size_t{64} << 10;
inline constexpr std::size_t kMaxLocalDescriptors = 4;

struct LocalMessage {
  std::string bytes;
  std::vector<Fd> descriptors;
};

/// Holds `name` against all other processes, without listening. Empty if it is taken.
Fd claim_local_name(const std::string& name);

/// A non-blocking listener.
Fd listen_local(const std::string& name);

/// Returns an empty Fd if nobody listens, or if the listener belongs to another user.
Fd connect_local(const std::string& name);

/// Returns an empty Fd if no connection is pending, or if it is from another user. Root and the
/// owner may connect to each other.
Fd accept_local(int listener);

/// The process that made the other end of a connection. 0 if this process cannot see it.
int process_behind(int socket);

std::pair<Fd, Fd> local_socket_pair();

/// `bytes` must not be empty. Returns false if the peer is gone or has read nothing for 5 s.
bool send_local(int socket, std::string_view bytes, const std::vector<int>& descriptors = {});

/// The next message of a readable socket, or nothing once the peer has closed it.
std::optional<LocalMessage> receive_local(int socket);

}  // namespace convoy
