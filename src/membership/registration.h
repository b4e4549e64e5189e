#pragma once

#include "membership/messages.h"
#include "membership/policy.h"

namespace convoy::membership {

/// Paces one kind of request: at most one is in flight, and a failure delays the next.
class RequestPacer {
 public:
  static constexpr Duration kRetryDelay = 100ms;

  /// Whether the request may be sent now. If so, it counts as sent.
  bool take(Alarm& alarm) {
    if (under_way_ || !alarm.reached(not_before_)) return false;
    return under_way_ = true;
  }
  void end(TimePoint not_before = {}) {
    under_way_ = false;
    not_before_ = not_before;
  }
  void hurry() { not_before_ = {}; }
  [[nodiscard]] bool under_way() const { return under_way_; }

 private:
  bool under_way_ = false;
  TimePoint not_before_;
};

/// Keeps a node's lease alive and its record in the store, through any outage.
class Registration {
 public:
  Registration(Duration ttl, TimePoint now);

  void handle(const event::Answered& answered, TimePoint now);
  void poll(const NodeRecord& record, Alarm& alarm, Effects& effects);

  /// 0 while there is none.
  [[nodiscard]] LeaseId lease() const { return lease_; }
  [[nodiscard]] bool is_stored(const NodeRecord& record) const { return stored_ == record; }
  [[nodiscard]] bool is_registered() const { return revision_ != 0; }
  [[nodiscard]] TimePoint last_contact() const { return last_contact_; }

  /// Whether a missing record shows that its node is gone, and not just that the store was down. It
  /// is false for one lease time after a gap in the store's answers, or after this node starts as a
  /// newcomer.
  bool trusts_absence(Alarm& alarm) const;

  /// Call it if the roster is empty or includes this node. An outage before this node's start then
  /// cannot matter.
  void note_present_from_the_start() { newcomer_until_ = {}; }

 private:
  void lose_lease(TimePoint now);

  Duration ttl_;
  LeaseId lease_ = 0;
  RequestPacer lease_pacer_;
  RequestPacer publish_pacer_;
  LeaseId published_under_ = 0;
  NodeRecord sent_;
  std::optional<NodeRecord> stored_;
  Revision revision_ = 0;
  TimePoint last_contact_;
  TimePoint trust_from_;
  TimePoint newcomer_until_;  ///< By then, nodes from before its start are back or gone.
};

}  // namespace convoy::membership
