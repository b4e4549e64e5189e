#pragma once

// Who is in the next roster, at which rank, and when it may start.

#include <span>
#include <string>
#include <vector>

#include "membership/records.h"

namespace convoy::membership {

struct RosterPlan {
  std::vector<const NodeRecord*> roster;  ///< By rank.
  std::string objection;                  ///< Why a node was left out although there was room.
};

/// Admits as many candidates as `range` allows. `previous` holds the last roster's ids by rank.
///
/// Survivors keep their ranks. Where the roster shrinks, the highest fill the gaps. A newcomer gets
/// the rank that it wants if that is free, and otherwise the lowest free one. Newcomers go in the
/// order of their addresses with `by_address`; otherwise the store's host goes first.
RosterPlan plan_roster(std::span<const std::string> previous,
                       std::vector<const NodeRecord*> candidates, NodeRange range, bool by_address);

enum class Start : std::uint8_t { kNever, kWhenSettled, kAtOnce };

/// When a roster of `count` nodes may start, after one of `last_count`.
Start when_to_start(int count, NodeRange range, int last_count);

}  // namespace convoy::membership
