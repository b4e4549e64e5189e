#include "membership/leadership.h"

namespace convoy::membership {
namespace {

template <typename Map, typename Changes>
void update(Map& map, Changes& changes) {
  for (auto& [key, value] : changes) {
    if (value) {
      map[key] = std::move(*value);
    } else {
      map.erase(key);
    }
  }
}

}  // namespace

Leadership::Leadership(const NodeRecord& self, const Policy& policy, bool may_lead)
    : id_(self.member.id), terms_(self.terms), policy_(policy), may_lead_(may_lead) {}

void Leadership::handle(const event::Answered& answered, TimePoint now) {
  // Whatever the answer, the watch shows what came of it, and that ends this wait early.
  (answered.request == Request::kCampaign ? campaign_pacer_ : propose_pacer_)
      .end(now + RequestPacer::kRetryDelay);
}

void Leadership::handle(const event::LeaderSeen& seen) {
  leader_ = seen;
  campaign_pacer_.hurry();
}

void Leadership::handle(event::InboxSeen seen) {
  if (term_ == 0 || (!inbox_ && !seen.is_snapshot)) return;
  if (seen.is_snapshot) inbox_ = Inbox();
  update(inbox_->nodes, seen.nodes);
  update(inbox_->commands, seen.commands);
}

void Leadership::poll(const std::optional<event::StateSeen>& seen, const Registration& registration,
                      Alarm& alarm, Effects& effects) {
  if (!leader_ || !seen) return;
  if (const Revision term = leader_->id == id_ ? leader_->revision : 0; term != term_) {
    term_ = term;
    inbox_.reset();
    coordinator_.emplace(id_, term, terms_, policy_);
    effects.emplace_back(effect::WatchInbox{term != 0});
  }
  if (may_lead_ && !has_leader() && registration.is_registered() && campaign_pacer_.take(alarm)) {
    effects.emplace_back(effect::Campaign{registration.lease()});
  }
  // An inbox without the leader's own record is out of date.
  if (!inbox_ || !coordinator_ || !inbox_->nodes.contains(id_) || propose_pacer_.under_way())
    return;

  if (seen->revision != proposed_on_) propose_pacer_.hurry();
  if (!propose_pacer_.take(alarm)) return;
  JobState next =
      coordinator_->decide(seen->state.get(), *inbox_, registration.trusts_absence(alarm), alarm);
  if (seen->state && next == *seen->state && inbox_->commands.empty()) return propose_pacer_.end();

  proposed_on_ = seen->revision;
  effect::Propose proposal{std::make_shared<const JobState>(std::move(next)), seen->revision,
                           term_};
  for (const auto& [name, command] : inbox_->commands) proposal.commands.push_back(name);
  effects.emplace_back(std::move(proposal));
}

}  // namespace convoy::membership
