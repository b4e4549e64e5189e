#pragma once

#include <map>

#include "net/connection.h"
#include "store/protocol.h"

namespace convoy::store {

/// The client of an embedded store on another node. It reconnects for as long as it lives.
class RemoteStore : public Store {
 public:
  /// A connection that answers nothing for `patience` is closed. That ends its leases, so
  /// `patience` should be at least the lease time.
  RemoteStore(net::Loop& loop, net::Endpoint address, std::string token, Duration patience);

  void commit(const Transaction& transaction, Done done) override;
  void grant(Duration ttl, Done done) override;
  void refresh(LeaseId lease, Done done) override;
  void revoke(LeaseId lease, Done done) override;
  Watch watch(const std::string& prefix, Watcher watcher) override;

 private:
  struct Pending {
    std::string message;
    Done done;
  };
  struct Watching {
    std::string prefix;
    std::weak_ptr<Watcher> watcher;
  };

  void connect();
  void on_open();
  void on_reply(const Reply& reply);
  void on_close(const net::Closure& closure);
  void send(Request request, Done done);
  void keep_alive();

  net::Loop& loop_;
  net::Endpoint address_;
  net::ConnectionOptions options_;
  std::unique_ptr<net::Connection> connection_;
  bool open_ = false;
  bool was_ever_open_ = false;
  Duration retry_delay_;
  net::Timer timer_;  ///< The next ping while open, and otherwise the next try.
  std::int64_t last_id_ = 0;
  std::map<std::int64_t, Pending> pending_;
  std::map<std::int64_t, Watching> watches_;
};

}  // namespace convoy::store
