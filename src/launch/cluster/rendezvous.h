#pragma once

#include "launch/output/logs.h"
#include "launch/spec/job_spec.h"
#include "store/server.h"

namespace convoy::launch {

struct Addresses {
  std::vector<std::string> store;  ///< Where to look for it, or to host it.
  std::string own;                 ///< What peers are told. Empty if there is no route.
};

/// From the addresses that the store's name resolves to, of which there is at least one.
Addresses choose_addresses(const JobSpec& spec, std::vector<std::string> resolved);

/// Opens the job's store, hosting it where that falls to this node, and finds the address that this
/// node advertises.
class Rendezvous {
 public:
  Rendezvous(net::Loop& loop, const JobSpec& spec, Logs& logs);

  [[nodiscard]] store::Store& store() const { return *store_; }
  [[nodiscard]] bool hosts_for_others() const { return server_ != nullptr; }
  [[nodiscard]] bool may_lead() const { return may_lead_; }
  [[nodiscard]] const std::string& address() const { return address_; }

 private:
  void open_etcd();
  /// Settles `address_`, and returns the store's.
  std::vector<std::string> find_store();
  bool try_to_host(const std::vector<std::string>& addresses);

  net::Loop& loop_;
  const JobSpec& spec_;
  Logs& logs_;
  std::unique_ptr<store::Store> store_;
  std::unique_ptr<store::Server> server_;
  bool may_lead_ = true;
  std::string address_;
  std::set<std::string> turned_away_;
};

/// Revokes the lease of a launcher that has died, on a loop of its own and within the lease time.
/// The embedded store needs no telling, since it sees the launcher's connection close.
void revoke_left_lease(const JobSpec& spec, store::LeaseId lease);

}  // namespace convoy::launch
