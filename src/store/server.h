#pragma once

#include <list>
#include <set>

#include "net/connection.h"
#include "store/local_store.h"
#include "store/protocol.h"

namespace convoy::store {

/// Serves a LocalStore to other nodes.
///
/// A lease ends as soon as its client's connection is closed from the other side. The kernel does
/// that for a killed process, so the job learns of it without waiting for the lease to run out.
class Server {
 public:
  static constexpr std::size_t kMaxClients = 8192;
  static constexpr std::size_t kMaxWatchesPerClient = 16;
  static constexpr std::size_t kMaxLeasesPerClient = 16;

  /// `on_rejected` is called for clients with another token or version.
  Server(net::Loop& loop, LocalStore& store, net::ConnectionOptions options,
         std::function<void(const std::string&)> on_rejected);

  /// Returns the port, or nothing if it is in use.
  std::optional<int> listen(const net::Endpoint& address);

 private:
  struct Client {
    std::unique_ptr<net::Connection> connection;
    std::map<std::int64_t, Store::Watch> watches;
    std::set<LeaseId> leases;
  };

  void admit(std::unique_ptr<net::Connection> connection);
  void serve(Client& client, const Request& request);
  void start_watch(Client& client, const Request& request);
  Outcome change(Client& client, const Request& request, Table& table);
  void dismiss(std::list<Client>::iterator client, const net::Closure& closure);

  net::Loop& loop_;
  LocalStore& store_;
  net::ConnectionOptions options_;
  std::function<void(const std::string&)> on_rejected_;
  std::vector<std::unique_ptr<net::Listener>> listeners_;
  std::list<Client> clients_;
};

}  // namespace convoy::store
