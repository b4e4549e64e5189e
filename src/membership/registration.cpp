#include "membership/registration.h"

#include <algorithm>

namespace convoy::membership {

Registration::Registration(Duration ttl, TimePoint now)
    : ttl_(ttl), last_contact_(now), newcomer_until_(now + ttl + 1s) {}

void Registration::handle(const event::Answered& answered, TimePoint now) {
  const auto [request, answer, value] = answered;
  if (request == Request::kPublish) {
    publish_pacer_.end(answer == Answer::kUnknown ? now + RequestPacer::kRetryDelay : now);
    if (published_under_ != lease_) return;
    stored_ = answer == Answer::kDone ? std::optional(sent_) : std::nullopt;
    if (answer == Answer::kDone || answer == Answer::kConflict) revision_ = value;
    if (answer == Answer::kNoLease) lose_lease(now);
    return;
  }
  lease_pacer_.end(now + (answer == Answer::kDone ? ttl_ / 3 : RequestPacer::kRetryDelay));
  if (answer == Answer::kNoLease) lose_lease(now);
  if (answer != Answer::kDone) return;
  if (request == Request::kGrant) lease_ = value;
  if (lease_ == 0) lease_pacer_.hurry();
  // Refreshes are a third of a lease apart, so no outage shorter than two thirds ends a lease.
  if (now - last_contact_ > ttl_ / 2) trust_from_ = now + ttl_;
  last_contact_ = now;
}

void Registration::lose_lease(TimePoint now) {
  lease_ = 0;
  stored_.reset();
  revision_ = 0;
  trust_from_ = now + ttl_;
  lease_pacer_.hurry();
}

void Registration::poll(const NodeRecord& record, Alarm& alarm, Effects& effects) {
  if (lease_pacer_.take(alarm)) {
    effects.push_back(lease_ == 0 ? Effect(effect::Grant{}) : Effect(effect::Refresh{lease_}));
  }
  if (lease_ != 0 && !is_stored(record) && publish_pacer_.take(alarm)) {
    sent_ = record;
    stored_.reset();
    published_under_ = lease_;
    effects.emplace_back(effect::Publish{record, lease_, revision_});
  }
}

bool Registration::trusts_absence(Alarm& alarm) const {
  return alarm.reached(std::max(trust_from_, newcomer_until_)) &&
         alarm.now() - last_contact_ <= ttl_ / 2;
}

}  // namespace convoy::membership
