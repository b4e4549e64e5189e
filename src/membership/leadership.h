#pragma once

#include "membership/coordinator.h"
#include "membership/registration.h"

namespace convoy::membership {

/// Campaigns for leadership when there is no leader, and runs a Coordinator while this node leads.
///
/// Every proposal is guarded by the revision of the leader's key, so a leader that was cut off and
/// replaced changes nothing, whatever it believes.
class Leadership {
 public:
  Leadership(const NodeRecord& self, const Policy& policy, bool may_lead);

  void allow_leading() { may_lead_ = true; }
  void handle(const event::Answered& answered, TimePoint now);
  void handle(const event::LeaderSeen& seen);
  void handle(event::InboxSeen seen);

  /// `seen` is absent until the store has first been read.
  void poll(const std::optional<event::StateSeen>& seen, const Registration& registration,
            Alarm& alarm, Effects& effects);

  [[nodiscard]] bool has_leader() const { return leader_ && leader_->revision != 0; }
  /// The leader key's revision while this node leads, and otherwise 0.
  [[nodiscard]] Revision term() const { return term_; }
  /// Null unless this node leads and has read the inbox.
  [[nodiscard]] const Inbox* inbox() const { return inbox_ ? &*inbox_ : nullptr; }

 private:
  std::string id_;
  Terms terms_;
  Policy policy_;
  bool may_lead_;
  std::optional<event::LeaderSeen> leader_;
  Revision term_ = 0;
  std::optional<Coordinator> coordinator_;
  std::optional<Inbox> inbox_;
  RequestPacer campaign_pacer_;
  RequestPacer propose_pacer_;
  Revision proposed_on_ = 0;
};

}  // namespace convoy::membership
