#pragma once

#include <map>
#include <variant>

#include "base/clock.h"
#include "membership/messages.h"

namespace convoy::simulation {

using namespace membership;

/// A job's keys with their values unencoded, and their history, from which watches resume.
class FakeStore {
 public:
  using SharedChange = std::variant<event::StateSeen, event::LeaderSeen>;

  explicit FakeStore(Duration lease_time) : lease_time_(lease_time) {}

  /// Carries out a request of the node `id`.
  event::Answered apply(const std::string& id, const Effect& request, TimePoint now);
  void add_command(const Command& command);
  void revoke(LeaseId lease);
  void expire(TimePoint now);

  /// What etcd does when it gets a new leader.
  void extend_leases(TimePoint now);
  /// What happens to the embedded store when its host is started again.
  void wipe();

  [[nodiscard]] event::InboxSeen inbox_snapshot() const;
  [[nodiscard]] bool is_empty() const {
    return !state.state && leader.revision == 0 && records_.empty();
  }

  int epoch = 0;  ///< Counts the wipes.
  event::StateSeen state{};
  event::LeaderSeen leader{};
  std::vector<SharedChange> shared_history;
  std::vector<event::InboxSeen> inbox_history;

 private:
  struct Stored {
    NodeRecord record;
    Revision revision;
    LeaseId lease;
  };

  event::Answered publish(const std::string& id, const effect::Publish& publish);
  event::Answered propose(const effect::Propose& propose);
  void set_state(StatePtr next);
  void erase_command(const std::string& name);

  Duration lease_time_;
  std::int64_t counter_ = 0;
  std::map<LeaseId, TimePoint> leases_;
  LeaseId leader_lease_ = 0;
  std::map<std::string, Stored> records_;
  std::map<std::string, Command> commands_;
};

}  // namespace convoy::simulation
