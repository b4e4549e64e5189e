#pragma once

#include <list>
#include <thread>

#include "ps/service.h"

namespace convoy::ps {

/// A Service on a port. It has a thread for each connection, so a request that waits for other
/// trainers simply blocks.
class Server {
 public:
  static constexpr std::size_t kMaxConnections = 8192;

  /// Listens when it returns. An empty token means none.
  Server(const net::Endpoint& address, std::string token, ServiceOptions options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  /// Closes all connections. A save or a load that is under way ends first.
  ~Server();

  [[nodiscard]] int port() const { return net::port_of(listener_.get()); }
  Service& service() { return service_; }

 private:
  struct Connection {
    Fd socket;
    std::atomic<bool> has_ended = false;
    std::thread thread;
  };

  void accept_all();
  void converse(int socket);

  std::string token_;
  Service service_;
  Fd listener_;
  std::atomic<bool> is_stopping_ = false;
  std::list<Connection> connections_;  ///< The acceptor's alone.
  std::thread acceptor_;
};

}  // namespace convoy::ps
