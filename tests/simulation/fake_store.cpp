#include "simulation/fake_store.h"

#include "base/overloaded.h"
#include "base/text.h"

namespace convoy::simulation {

using event::Answered;

Answered FakeStore::apply(const std::string& id, const Effect& request, TimePoint now) {
  return std::visit(
      Overloaded{[&](const effect::Grant&) -> Answered {
                   leases_[++counter_] = now + lease_time_;
                   return {Request::kGrant, Answer::kDone, counter_};
                 },
                 [&](const effect::Refresh& refresh) -> Answered {
                   if (!leases_.contains(refresh.lease))
                     return {Request::kRefresh, Answer::kNoLease};
                   leases_[refresh.lease] = now + lease_time_;
                   return {Request::kRefresh, Answer::kDone};
                 },
                 [&](const effect::Campaign& campaign) -> Answered {
                   if (leader.revision != 0) return {Request::kCampaign, Answer::kConflict};
                   if (!leases_.contains(campaign.lease))
                     return {Request::kCampaign, Answer::kNoLease};
                   leader_lease_ = campaign.lease;
                   shared_history.emplace_back(leader = {id, ++counter_});
                   return {Request::kCampaign, Answer::kDone};
                 },
                 [&](const effect::Release& release) -> Answered {
                   if (release.clean_up_as_leader != 0 &&
                       release.clean_up_as_leader == leader.revision) {
                     set_state(nullptr);
                     while (!commands_.empty()) erase_command(commands_.begin()->first);
                   }
                   revoke(release.lease);
                   return {Request::kRelease, Answer::kDone};
                 },
                 [&](const effect::Publish& effect) { return publish(id, effect); },
                 [&](const effect::Propose& effect) { return propose(effect); },
                 [](const auto&) -> Answered { throw std::logic_error("not a request"); }},
      request);
}

Answered FakeStore::publish(const std::string& id, const effect::Publish& publish) {
  const Revision current = records_.contains(id) ? records_.at(id).revision : 0;
  if (current != publish.revision) return {Request::kPublish, Answer::kConflict, current};
  if (!leases_.contains(publish.lease)) return {Request::kPublish, Answer::kNoLease};
  records_[id] = {publish.record, ++counter_, publish.lease};
  inbox_history.push_back({.nodes = {{id, publish.record}}});
  return {Request::kPublish, Answer::kDone, counter_};
}

Answered FakeStore::propose(const effect::Propose& propose) {
  if (propose.state_revision != state.revision || propose.leader_revision != leader.revision) {
    return {Request::kPropose, Answer::kConflict};
  }
  set_state(propose.state);
  for (const auto& name : propose.commands) erase_command(name);
  return {Request::kPropose, Answer::kDone};
}

void FakeStore::set_state(StatePtr next) {
  const Revision revision = next ? ++counter_ : 0;
  shared_history.emplace_back(state = {std::move(next), revision, revision == 0});
}

void FakeStore::add_command(const Command& command) {
  const std::string name = concat(1000000 + ++counter_);
  commands_[name] = command;
  inbox_history.push_back({.commands = {{name, command}}});
}

void FakeStore::erase_command(const std::string& name) {
  inbox_history.push_back({.commands = {{name, std::nullopt}}});
  commands_.erase(name);
}

void FakeStore::revoke(LeaseId lease) {
  if (leases_.erase(lease) == 0) return;
  if (leader.revision != 0 && leader_lease_ == lease) shared_history.emplace_back(leader = {});
  std::erase_if(records_, [&](const auto& entry) {
    if (entry.second.lease == lease)
      inbox_history.push_back({.nodes = {{entry.first, std::nullopt}}});
    return entry.second.lease == lease;
  });
}

void FakeStore::expire(TimePoint now) {
  for (auto lease = leases_.begin(); lease != leases_.end();) {
    const auto [id, end] = *lease++;
    if (end <= now) revoke(id);
  }
}

void FakeStore::extend_leases(TimePoint now) {
  for (auto& [id, end] : leases_) end = now + lease_time_;
}

void FakeStore::wipe() {
  ++epoch;
  state = {};
  leader = {};
  leases_.clear();
  records_.clear();
  commands_.clear();
}

event::InboxSeen FakeStore::inbox_snapshot() const {
  event::InboxSeen seen{.is_snapshot = true};
  for (const auto& [id, stored] : records_) seen.nodes.emplace_back(id, stored.record);
  for (const auto& [name, command] : commands_) seen.commands.emplace_back(name, command);
  return seen;
}

}  // namespace convoy::simulation
