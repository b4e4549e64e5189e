#include "ps/server.h"

#include <poll.h>
#include <sys/socket.h>

namespace convoy::ps {
namespace {
constexpr Duration kHandshakeTimeout = 30s;
}

Server::Server(const net::Endpoint& address, std::string token, ServiceOptions options)
    : token_(std::move(token)),
      service_(std::move(options)),
      listener_(net::listen_tcp(address)),
      acceptor_([this] { accept_all(); }) {}

// NOLINTNEXTLINE(bugprone-exception-escape): joining a running thread does not fail.
Server::~Server() {
  is_stopping_ = true;
  ::shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
  for (const Connection& connection : connections_) ::shutdown(connection.socket.get(), SHUT_RDWR);
  service_.sync().stop();
  for (Connection& connection : connections_) connection.thread.join();
}

void Server::accept_all() {
  while (!is_stopping_) {
    const bool is_called = net::wait_for_socket(listener_.get(), POLLIN, Clock::now());
    connections_.remove_if([](Connection& connection) {
      if (!connection.has_ended) return false;
      connection.thread.join();
      return true;
    });
    Fd socket = is_called ? net::accept_tcp(listener_.get()) : Fd();
    if (is_called && !socket && !is_stopping_)
      std::this_thread::sleep_for(10ms);  // Out of descriptors, most likely.
    if (!socket || connections_.size() >= kMaxConnections) continue;
    Connection& connection = connections_.emplace_back();
    connection.socket = std::move(socket);
    try {
      connection.thread = std::thread([this, &connection] {
        converse(connection.socket.get());
        ::shutdown(connection.socket.get(), SHUT_RDWR);
        connection.has_ended = true;
      });
    } catch (const std::system_error&) {  // Out of threads. The client tries again.
      connections_.pop_back();
    }
  }
}

void Server::converse(int socket) {
  try {
    net::Stream stream(socket, net::Framing::Side::kServer, token_,
                       Clock::now() + kHandshakeTimeout);
    Service::Caller caller(service_);
    net::Frame request;
    net::Frame reply;
    // A client may be silent for as long as it likes once it has greeted. TCP's probes, which its
    // kernel answers, put the deadline on this wait.
    for (TimePoint deadline = Clock::now() + kHandshakeTimeout;; deadline = TimePoint::max()) {
      try {
        stream.receive(request, kMaxFrameBytes, deadline);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kInvalidArgument) throw;
        write_failure(reply, error);
        return stream.send(reply.view(), Clock::now() + kHandshakeTimeout);
      }
      caller.answer(request, reply);
      stream.send(reply.view(), Clock::now() + std::max(caller.timeout(), kHandshakeTimeout));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client's error says it.
  }
}

}  // namespace convoy::ps
