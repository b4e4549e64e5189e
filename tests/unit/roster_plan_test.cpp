#include "membership/roster_plan.h"

#include <deque>

#include "base/text.h"
#include "support.h"

namespace convoy::membership {
namespace {

/// Nodes are written "id" or "id=wanted rank". Returns the ids by rank.
std::string last_roster(const std::string& previous, const std::string& live, NodeRange range,
                        bool by_address = false) {
  std::deque<NodeRecord> records;
  std::vector<const NodeRecord*> candidates;
  for (const auto& node : split(live, ',')) {
    const auto parts = split(node, '=');
    records.push_back({.member = {.id = parts[0], .address = parts[0]},
                       .wanted_rank = parts.size() > 1 ? std::stoi(parts[1]) : -1,
                       .hosts_store = parts[0] == "host"});
    candidates.push_back(&records.back());
  }
  std::vector<std::string> ids;
  for (const NodeRecord* node :
       plan_roster(split(previous, ','), candidates, range, by_address).roster) {
    ids.push_back(node->member.id);
  }
  return join(ids, ",");
}

TEST(Start, AFixedCountWaitsForAllItsNodes) {
  EXPECT_EQ(when_to_start(2, {2, 2}, 2), Start::kAtOnce);
  EXPECT_EQ(when_to_start(1, {2, 2}, 2), Start::kNever);
}

TEST(Start, ARangeStartsAtOnceWhenFullOrAsLargeAsBefore) {
  EXPECT_EQ(when_to_start(2, {2, 4}, 4), Start::kWhenSettled);
  EXPECT_EQ(when_to_start(3, {2, 4}, 4), Start::kWhenSettled);
  EXPECT_EQ(when_to_start(4, {2, 4}, 4), Start::kAtOnce);
  EXPECT_EQ(when_to_start(1, {2, 4}, 4), Start::kNever);
  EXPECT_EQ(when_to_start(2, {2, 4}, 2), Start::kAtOnce);
}

TEST(RosterPlan, TheSameNodesKeepTheirRanks) {
  EXPECT_EQ(last_roster(".2,.1", ".1,.2", {2, 2}), ".2,.1");
}

TEST(RosterPlan, AReplacementTakesTheLostRank) {
  EXPECT_EQ(last_roster(".1,.2", ".1,.3=1", {2, 2}), ".1,.3");
  EXPECT_EQ(last_roster(".1,.2", ".1,.3", {2, 2}), ".1,.3");
  EXPECT_EQ(last_roster(".1,.2", ".2,.3", {2, 2}), ".3,.2");
}

TEST(RosterPlan, NewcomersAreAppended) {
  EXPECT_EQ(last_roster(".1,.2", ".0,.2,.1", {2, 4}), ".1,.2,.0");
}

TEST(RosterPlan, OnShrinkingTheHighestFillTheGaps) {
  EXPECT_EQ(last_roster(".0,.1,.2,.3", ".1,.2,.3", {2, 4}), ".3,.1,.2");
  EXPECT_EQ(last_roster("6001,6002,6003,6004", "6001,6003", {2, 4}), "6001,6003");
  EXPECT_EQ(last_roster("a,b,c,d,e", "c,d,e", {2, 5}), "d,e,c");
}

TEST(RosterPlan, NodesBeyondTheMaximumAreLeftOutNewcomersFirst) {
  EXPECT_EQ(last_roster("y,z", "a,y,z", {1, 2}), "y,z");
  EXPECT_EQ(last_roster("x,y,z", "x,y,z", {1, 2}), "x,y");
}

TEST(RosterPlan, TheFirstRosterGoesByWishThenHostOrElseByAddress) {
  EXPECT_EQ(last_roster("", "a,host,b=0", {3, 3}), "b,host,a");
  EXPECT_EQ(last_roster("", "10.0.0.10=0,10.0.0.9=1", {2, 2}, true), "10.0.0.9,10.0.0.10");
}

TEST(RosterPlan, ARankOfAFixedJobIsGivenOnlyOnce) {
  EXPECT_EQ(last_roster("", "a=0,b=0", {2, 2}), "a");
}

}  // namespace
}  // namespace convoy::membership
