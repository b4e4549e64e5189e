#pragma once

#include "launch/job_spec.h"
#include "launch/output/logs.h"
#include "store/server.h"

namespace convoy::launch {

/// Opens the job's store, hosting it where that falls to this node, and finds the address that this
/// node advertises.
class MeetingPoint {
 public:
  MeetingPoint(net::Loop& loop, const JobSpec& spec, Logs& logs);

  [[nodiscard]] store::Store& store() const { return *store_; }
  [[nodiscard]] bool hosts_for_others() const { return server_ != nullptr; }
  [[nodiscard]] bool may_lead() const { return may_lead_; }
  [[nodiscard]] const std::string& address() const { return address_; }

 private:
  void open_etcd();
  void advertise_route_to(const std::string& store_address);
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

}  // namespace convoy::launch
