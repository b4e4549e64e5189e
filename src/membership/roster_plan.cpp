#include "membership/roster_plan.h"

#include <algorithm>
#include <climits>
#include <map>
#include <tuple>
#include <unordered_map>

#include "base/text.h"

namespace convoy::membership {
namespace {

/// Orders dotted addresses by their numbers: 10.0.0.9 before 10.0.0.10.
std::vector<std::pair<std::size_t, std::string>> address_order(const std::string& address) {
  std::vector<std::pair<std::size_t, std::string>> key;
  for (auto& part : split(address, '.')) key.emplace_back(part.size(), std::move(part));
  return key;
}

void sort_newcomers(std::vector<const NodeRecord*>& nodes, bool by_address) {
  const auto key = [](const NodeRecord* node) {
    return std::tuple<int, bool, const std::string&, const std::string&>(
        node->wanted_rank < 0 ? INT_MAX : node->wanted_rank, !node->hosts_store, node->member.name,
        node->member.id);
  };
  std::ranges::sort(nodes, {}, key);
  if (by_address) {
    std::ranges::stable_sort(nodes, {},
                             [](auto* node) { return address_order(node->member.address); });
  }
}

}  // namespace

RosterPlan plan_roster(std::span<const std::string> previous,
                       std::vector<const NodeRecord*> candidates, NodeRange range,
                       bool by_address) {
  std::unordered_map<std::string_view, std::size_t> old_ranks;
  for (std::size_t rank = 0; rank < previous.size(); ++rank) old_ranks[previous[rank]] = rank;
  std::map<std::size_t, const NodeRecord*> survivors;
  std::erase_if(candidates, [&](const NodeRecord* node) {
    const auto old = old_ranks.find(node->member.id);
    return old != old_ranks.end() && survivors.emplace(old->second, node).second;
  });
  const auto room = static_cast<std::size_t>(range.max);
  while (survivors.size() > room) survivors.erase(std::prev(survivors.end()));
  sort_newcomers(candidates, by_address);

  // In a job of a fixed size, a rank that was asked for is a promise, and only one node can have
  // it.
  RosterPlan roster_plan;
  std::map<int, const NodeRecord*> claims;
  for (const auto& [rank, node] : survivors) claims.emplace(node->wanted_rank, node);
  std::vector<const NodeRecord*> newcomers;
  for (const NodeRecord* node : candidates) {
    if (survivors.size() + newcomers.size() == room) break;
    const auto [claim, is_first] = claims.emplace(node->wanted_rank, node);
    if (is_first || node->wanted_rank < 0 || range.min != range.max) {
      newcomers.push_back(node);
    } else {
      roster_plan.objection = concat(label(claim->second->member), " and ", label(node->member),
                                     " both ask for node rank ", node->wanted_rank);
    }
  }

  auto& roster = roster_plan.roster;
  roster.resize(survivors.size() + newcomers.size());
  std::vector<const NodeRecord*> unranked;
  const auto offer = [&](std::size_t rank, const NodeRecord* node) {
    if (rank < roster.size() && roster[rank] == nullptr) {
      roster[rank] = node;
    } else {
      unranked.push_back(node);
    }
  };
  for (const auto& [rank, node] : survivors) offer(rank, node);
  for (const NodeRecord* node : newcomers) {
    offer(by_address || node->wanted_rank < 0 ? SIZE_MAX : node->wanted_rank, node);
  }
  auto next = unranked.begin();
  for (auto& last_roster : roster) {
    if (last_roster == nullptr) last_roster = *next++;
  }
  return roster_plan;
}

Start when_to_start(int count, NodeRange range, int last_count) {
  if (count < range.min) return Start::kNever;
  return count >= range.max || count == last_count ? Start::kAtOnce : Start::kWhenSettled;
}

}  // namespace convoy::membership
