#pragma once

#include "launch/cluster/requests.h"
#include "membership/coordinator.h"
#include "net/loop.h"
#include "store/store.h"

namespace convoy::launch {

/// A running job, as its store shows it.
struct JobView {
  membership::JobState state;
  std::string leader;  ///< Empty while there is none.
  std::map<std::string, membership::NodeRecord> nodes;
};

/// Looks at a running job and sends it commands. Each call blocks, and throws at the deadline.
class Control {
 public:
  /// `job_id` may be empty for an embedded store, which has one job.
  Control(const StoreSpec& store, const std::string& job_id, Duration timeout);

  [[nodiscard]] const JobView& view() const { return view_; }

  /// Returns once the leader has carried out the command.
  void send(membership::Command command);

  /// Returns the nodes' answers once they are enough, or those that came within `timeout`. It also
  /// returns if the job ends.
  Inquiry::Answers ask_nodes(NodeRequest request, Duration timeout,
                             std::function<bool(const Inquiry::Answers&)> is_enough);

  // Unlike `view`, these follow the store while a call waits.
  [[nodiscard]] bool has_job_ended() const;
  [[nodiscard]] bool has_node(const std::string& id) const {
    return entries_->contains(keys_.nodes + id);
  }

  /// The id of the one node that has this id, node rank, host name or address.
  [[nodiscard]] std::string find_node(const std::string& name) const;

 private:
  void read_view();
  void revoke(store::LeaseId lease);
  store::Outcome ask(const std::function<void(store::Store::Done)>& request);
  void wait_until(const std::function<bool()>& done, const std::string& what);

  net::Loop loop_;
  std::unique_ptr<store::Store> store_;
  JobKeys keys_;
  Duration timeout_;
  TimePoint deadline_;
  std::optional<store::Trouble> trouble_;
  std::optional<std::map<std::string, std::string>> entries_;
  std::set<std::string> erased_;
  store::Store::Watch watch_;
  JobView view_;
};

}  // namespace convoy::launch
