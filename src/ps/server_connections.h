#pragma once

#include <convoy/ps_options.h>
#include <unistd.h>

#include <functional>

#include "ps/protocol.h"

namespace convoy::ps {

/// A client's connection to each server, for one thread at a time.
class ServerConnections {
 public:
  explicit ServerConnections(ClientOptions options);

  [[nodiscard]] std::size_t size() const { return links_.size(); }
  [[nodiscard]] const ClientOptions& options() const { return options_; }
  /// False in a forked child, whose sockets are its parent's.
  [[nodiscard]] bool is_owner() const { return ::getpid() == owner_; }

  /// Drops the requests of the last exchange.
  void begin();
  /// Adds a request for this server to the exchange.
  Writer request(std::size_t server, Op op);
  Writer more(std::size_t server) { return Writer(links_[server].request); }

  /// Sends all requests and then reads all replies, so the servers work side by side. Throws the
  /// first error once all have answered. `patience` is how long they may take, if not the timeout.
  void exchange(std::optional<Duration> patience = std::nullopt);
  [[nodiscard]] Reader reply(std::size_t server) const;

  /// The same request for all servers. Returns their replies.
  std::vector<Reader> ask_all(Op op, const std::function<void(Writer)>& fill = {},
                              std::optional<Duration> patience = std::nullopt);

  /// Tells the servers that can be reached at once that this client has finished. No request may
  /// follow.
  void close();
  /// Closes the connections without telling the servers, as a crash would. In a forked child it
  /// closes only the child's descriptors, so that the parent's connections end with the parent.
  void abandon();
  [[nodiscard]] bool is_closed() const { return is_closed_; }

 private:
  struct ServerConnection {
    net::Endpoint endpoint;
    std::string name;
    Fd socket;
    std::unique_ptr<net::Stream> stream;
    std::string incarnation;
    net::Frame request;
    net::Frame reply;
    int breaks = 0;  ///< In this exchange.

    void drop() {
      stream.reset();
      socket.reset();
    }
  };

  void connect(ServerConnection& link, Duration patience);
  void handshake(ServerConnection& link, TimePoint deadline);
  void send(ServerConnection& link, Duration patience);
  /// False if `action` breaks the connection, and the request is to be sent again.
  template <typename Action>
  bool survives(ServerConnection& link, const Action& action);

  ClientOptions options_;
  std::int64_t id_;
  pid_t owner_ = ::getpid();
  std::vector<ServerConnection> links_;
  std::int64_t sequence_ = 0;
  bool is_closed_ = false;
};

}  // namespace convoy::ps
