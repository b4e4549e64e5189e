#include "membership/records.h"

#include <algorithm>
#include <tuple>

#include "base/text.h"

namespace convoy::membership {

std::string to_string(NodeRange range) {
  return range.min == range.max ? concat(range.min) : concat(range.min, ':', range.max);
}

std::string label(const Member& member) {
  return concat("node ", member.id, " (", member.name, ')');
}

bool outranks(const Failure& a, const Failure& b) {
  return std::tuple(a.consequence.empty(), a.exit_code != kRelaunchCode, a.bystander, a.time) <
         std::tuple(b.consequence.empty(), b.exit_code != kRelaunchCode, b.bystander, b.time);
}

std::string report_of(const Failure& failure, const std::string& consequence) {
  std::string text = concat(consequence, ": ", failure.summary);
  if (!failure.evidence.empty()) text += "\n    " + replace_all(failure.evidence, "\n", "\n    ");
  return text;
}

int rank_in(const std::vector<Member>& roster, const std::string& id) {
  const auto found = std::ranges::find(roster, id, &Member::id);
  return found == roster.end() ? -1 : static_cast<int>(found - roster.begin());
}

}  // namespace convoy::membership
