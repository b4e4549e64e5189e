#pragma once

#include <convoy/ps_options.h>

#include "ps/protocol.h"

namespace convoy::ps {

/// A server's own timeout error, which says for whom it waited, should come before the client's.
inline constexpr Duration kTimeoutMargin = 30s;

/// One connection of a client to a server.
class ServerLink {
 public:
  /// `options` must outlive it, and must have a token.
  ServerLink(const ClientOptions& options, std::int64_t client, std::size_t server);

  /// "server 1 at HOST:PORT".
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Tries to connect until `patience` is over, and returns the name of the server's process, its
  /// *incarnation*. Throws net::Broken with the last reason, at once for a refusal if
  /// `expects_listener`.
  std::string open(const Greeting& greeting, Duration patience, bool expects_listener);
  [[nodiscard]] bool is_open() const { return stream_ != nullptr; }
  [[nodiscard]] int socket() const { return socket_.get(); }
  void drop();
  /// Closes only the descriptor, as a forked child must.
  void abandon() { socket_.reset(); }

  // These throw net::Broken if the connection breaks, and then drop it.
  void send(std::string_view request, TimePoint deadline);
  void receive(net::Frame& reply, TimePoint deadline);

  [[noreturn]] void fail_lost(const std::string& why) const;

 private:
  std::string handshake(const Greeting& greeting, TimePoint deadline);
  template <typename Action>
  void transfer(const Action& action);

  const ClientOptions* options_;
  std::int64_t client_;
  std::size_t server_;
  net::Endpoint endpoint_;
  std::string name_;
  Fd socket_;
  std::unique_ptr<net::Stream> stream_;
};

}  // namespace convoy::ps
