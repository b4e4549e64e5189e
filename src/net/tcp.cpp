#include "net/tcp.h"

#include <linux/pkt_sched.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <memory>

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::net {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses addresses_of(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int code =
      ::getaddrinfo(endpoint.host.c_str(), concat(endpoint.port).c_str(), &hints, &found);
  if (code != 0) throw Broken(concat("cannot resolve ", endpoint.host, ": ", ::gai_strerror(code)));
  return {found, ::freeaddrinfo};
}

Fd socket_for(const addrinfo& address) {
  return Fd(::socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const Fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

Fd tuned(Fd socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 60'000);
  return socket;
}

/// Dialling a free port of this machine from that very port succeeds, and would keep it taken.
bool is_connected_to_itself(const Fd& socket) {
  sockaddr_storage own{};
  sockaddr_storage peer{};
  socklen_t size = sizeof own;
  return ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &size) == 0 &&
         ::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
         std::string_view(reinterpret_cast<char*>(&own), size) ==
             std::string_view(reinterpret_cast<char*>(&peer), size);
}

}  // namespace

Fd listen_tcp(const Endpoint& address) {
  const Addresses found = addresses_of(address);
  Fd socket = socket_for(*found);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (!socket || ::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail_errno("cannot listen on ", to_string(address));
  }
  return socket;
}

int port_of(int socket) {
  sockaddr_in6 address{};  // Both families have the port in the same place.
  socklen_t size = sizeof address;
  if (::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0)
    fail_errno("cannot read a socket's port");
  return ntohs(address.sin6_port);
}

Fd accept_tcp(int listener) {
  Fd socket(::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  return socket ? tuned(std::move(socket)) : Fd();
}

Fd connect_tcp(const Endpoint& peer, TimePoint deadline) {
  const Addresses found = addresses_of(peer);
  int code = 0;
  for (const addrinfo* address = found.get(); address != nullptr; address = address->ai_next) {
    Fd socket = socket_for(*address);
    code =
        socket && ::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (code == EINPROGRESS) {
      socklen_t size = sizeof code;
      code = ETIMEDOUT;
      if (wait_for_socket(socket.get(), POLLOUT, deadline))
        ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &code, &size);
    }
    if (code == 0 && is_connected_to_itself(socket)) code = ECONNREFUSED;
    if (code == 0) return tuned(std::move(socket));
  }
  const bool refused = code == ECONNREFUSED;
  throw Broken(refused ? "nothing listens there" : errno_text(code), refused);
}

void mark_as_background_traffic(const Fd& socket) {
  set_option(socket, IPPROTO_IP, IP_TOS, IPTOS_CLASS_CS1);
  set_option(socket, IPPROTO_IPV6, IPV6_TCLASS, IPTOS_CLASS_CS1);
  set_option(socket, SOL_SOCKET, SO_PRIORITY, TC_PRIO_BULK);
}

bool wait_for_socket(int socket, short events, TimePoint deadline) {
  // A signal ends the slice early.
  constexpr int kSliceMilliseconds = 100;
  pollfd watched{.fd = socket, .events = events};
  while (::poll(&watched, 1, kSliceMilliseconds) <= 0) {
    check_interrupt();
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

}  // namespace convoy::net
