#include "launch/inspect/rank_state.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "base/text.h"
#include "store/store.h"

namespace convoy::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Frame, file, line, function)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stack, title, pid, frames)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GroupRecord, group, entered, pending, pending_number)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankState, server, is_node_moving, rank, host, pid, condition,
                                   stacks, groups, collectives)

namespace {

constexpr std::ptrdiff_t kMostFrames = 128;

template <typename Item>
std::vector<Item> decode_list(std::string_view text) {
  return parse_json<std::vector<Item>>(text).value_or(std::vector<Item>());
}

}  // namespace

bool Frame::is_users() const {
  constexpr std::array kLibraryPaths{"/site-packages/", "/dist-packages/", "/lib/python3",
                                     "/lib64/python3",  "/convoy/_",       "/_convoy_"};
  return !file.empty() && !file.starts_with("<frozen") &&
         std::ranges::none_of(kLibraryPaths, [this](const char* part) {
           return file.find(part) != std::string::npos;
         });
}

std::string encode_ranks(std::vector<RankState> ranks) {
  for (std::ptrdiff_t kept = kMostFrames; kept > 0; kept /= 2) {
    for (RankState& rank : ranks) {
      for (Stack& stack : rank.stacks) {
        if (std::ssize(stack.frames) > kept)
          stack.frames.erase(stack.frames.begin(), stack.frames.end() - kept);
      }
    }
    std::string text = json_text(ranks);
    if (text.size() < store::kMaxValueBytes) return text;
  }
  return "[]";
}

JobStacks read_answers(const std::vector<membership::Member>& roster,
                       const std::map<std::string, std::string>& answers) {
  JobStacks found;
  for (const membership::Member& node : roster) {
    if (answers.contains(node.id))
      std::ranges::move(decode_list<RankState>(answers.at(node.id)),
                        std::back_inserter(found.ranks));
    else
      found.silent_nodes.push_back(label(node));
  }
  std::erase_if(found.ranks, [&found](const RankState& state) {
    if (state.server.empty()) return false;
    found.silent_nodes.push_back(
        concat(state.server, " on ", state.host, " (", state.condition, ')'));
    return true;
  });
  return found;
}

bool have_all_answered(const std::vector<membership::Member>& roster,
                       const std::map<std::string, std::string>& answers) {
  return std::ranges::all_of(roster, [&](const auto& node) { return answers.contains(node.id); });
}

std::vector<GroupRecord> decode_groups(std::string_view text) {
  return decode_list<GroupRecord>(text);
}

}  // namespace convoy::launch
