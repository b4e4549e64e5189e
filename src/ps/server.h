#pragma once

#include "net/stream_server.h"
#include "ps/service.h"

namespace convoy::ps {

/// A Service on a port.
class Server {
 public:
  static constexpr std::size_t kMaxConnections = 16384;

  /// Listens when it returns. An empty token means none.
  Server(const net::Endpoint& address, std::string token, ServiceOptions options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  /// Closes all connections. A save or a load that is under way ends first.
  ~Server();

  [[nodiscard]] int port() const { return streams_.port(); }
  Service& service() { return service_; }

 private:
  int threads_;
  Service service_;
  net::StreamServer streams_;
};

}  // namespace convoy::ps
