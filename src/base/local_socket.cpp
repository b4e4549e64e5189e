#include "base/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/error.h"

namespace convoy {
namespace {

constexpr std::size_t kControlBytes = CMSG_SPACE(kMaxLocalDescriptors * sizeof(int));

Fd with_send_deadline(Fd socket) {
  const timeval limit{.tv_sec = 5, .tv_usec = 0};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  return socket;
}

/// A new socket on which `attach`, bind or connect, succeeded.
Fd open_named(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{};
  if (name.size() >= sizeof address.sun_path) fail_invalid("socket name is too long: ", name);
  address.sun_family = AF_UNIX;
  name.copy(&address.sun_path[1], name.size());
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());

  Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!socket) fail_errno("cannot create a Unix socket");
  socket = with_send_deadline(std::move(socket));
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) != 0) return {};
  return socket;
}

Fd if_trusted(Fd socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (!socket || ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return {};
  return peer.uid == ::geteuid() || peer.uid == 0 ? std::move(socket) : Fd();
}

}  // namespace

Fd claim_local_name(const std::string& name) { return open_named(name, ::bind); }

Fd listen_local(const std::string& name) {
  Fd socket = claim_local_name(name);
  if (!socket || ::listen(socket.get(), SOMAXCONN) != 0) fail_errno("cannot listen on @", name);
  set_nonblocking(socket.get());
  return socket;
}

Fd connect_local(const std::string& name) { return if_trusted(open_named(name, ::connect)); }

Fd accept_local(int listener) {
  Fd socket = if_trusted(Fd(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)));
  return socket ? with_send_deadline(std::move(socket)) : Fd();
}

int process_behind(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

std::pair<Fd, Fd> local_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot create a socket pair");
  }
  return {with_send_deadline(Fd(ends[0])), with_send_deadline(Fd(ends[1]))};
}

bool send_local(int socket, std::string_view bytes, const std::vector<int>& descriptors) {
  if (bytes.empty() || bytes.size() > kMaxLocalMessage ||
      descriptors.size() > kMaxLocalDescriptors) {
    fail_invalid("a local message of ", bytes.size(), " bytes and ", descriptors.size(),
                 " descriptors is outside the limits");
  }
  iovec data{.iov_base = const_cast<char*>(bytes.data()), .iov_len = bytes.size()};
  alignas(cmsghdr) std::array<char, kControlBytes> control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (!descriptors.empty()) {
    const std::size_t size = descriptors.size() * sizeof(int);
    message.msg_control = control.data();
    message.msg_controllen = CMSG_SPACE(size);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(size);
    std::memcpy(CMSG_DATA(header), descriptors.data(), size);
  }
  return TEMP_FAILURE_RETRY(::sendmsg(socket, &message, MSG_NOSIGNAL)) > 0;
}

std::optional<LocalMessage> receive_local(int socket) {
  LocalMessage result{.bytes = std::string(kMaxLocalMessage, '\0'), .descriptors = {}};
  iovec data{.iov_base = result.bytes.data(), .iov_len = result.bytes.size()};
  alignas(cmsghdr) std::array<char, kControlBytes> control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  const ssize_t size = TEMP_FAILURE_RETRY(::recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (size <= 0) return std::nullopt;
  result.bytes.resize(static_cast<std::size_t>(size));

  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; at < header->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      result.descriptors.emplace_back(fd);
    }
  }
  return result;
}

}  // namespace convoy
