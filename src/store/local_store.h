#pragma once

#include <map>

#include "net/loop.h"
#include "store/table.h"

namespace convoy::store {

/// The embedded store, in the process that hosts it. A one-node job uses it with no socket at all.
class LocalStore : public Store {
 public:
  explicit LocalStore(net::Loop& loop);

  void commit(const Transaction& transaction, Done done) override;
  void grant(Duration ttl, Done done) override;
  void refresh(LeaseId lease, Done done) override;
  void revoke(LeaseId lease, Done done) override;
  Watch watch(const std::string& prefix, Watcher watcher) override;

  /// Runs `change` on the table, and notifies the watchers. It is for the Server, which handles an
  /// exceeded limit itself.
  Outcome apply(const std::function<Outcome(Table&)>& change);

 private:
  void request(const std::function<Outcome(Table&)>& change, Done done);
  void expire();
  void notify();
  void deliver(const std::weak_ptr<Watcher>& watcher, std::shared_ptr<const Update> update);

  net::Loop& loop_;
  Table table_;
  net::Timer expiry_;
  std::map<std::string, std::vector<std::weak_ptr<Watcher>>> watchers_;  ///< By prefix.
};

}  // namespace convoy::store
