#pragma once

// Where a rank is at one moment: its stacks, and how far it has come in its collectives.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "membership/records.h"

namespace convoy::launch {

inline constexpr const char* kStoppedCondition = "stopped by a signal";

struct Frame {
  std::string file;  ///< Empty in native code.
  int line = 0;
  std::string function;

  /// Whether the frame is in the user's own code, and not in Python's or an installed library's.
  [[nodiscard]] bool is_users() const;
};

struct Stack {
  std::string title;  ///< Empty for the main thread of the training process.
  int pid = 0;
  std::vector<Frame> frames;  ///< The innermost comes last.
};

/// A rank's last collectives in one process group, from torch's flight recorder.
struct GroupRecord {
  std::string group;         ///< "0" is the default group.
  std::int64_t entered = 0;  ///< The number of the last collective that the rank has entered.
  std::string pending;       ///< The oldest unfinished operation with its input sizes, or empty.
  std::int64_t pending_number = 0;
};

struct RankState {
  std::string server;  ///< The label of a parameter server, which is listed only if it is stopped.
  bool is_node_moving = false;  ///< Some worker of its node has made progress of late.
  int rank = 0;
  std::string host;
  int pid = 0;
  std::string condition;      ///< Such as "stopped by a signal". Empty for an ordinary process.
  std::vector<Stack> stacks;  ///< The main thread's comes first. Idle threads are left out.
  std::vector<GroupRecord> groups;
  std::int64_t collectives = 0;  ///< How many collectives of Convoy's backend it has entered.

  [[nodiscard]] bool is_stopped() const { return condition.starts_with(kStoppedCondition); }
};

/// Leaves out outer frames as far as is needed to fit into a value of the store.
std::string encode_ranks(std::vector<RankState> ranks);
/// Returns no records for any other text.
std::vector<GroupRecord> decode_groups(std::string_view text);

struct JobStacks {
  std::vector<RankState> ranks;
  std::vector<std::string> silent_nodes;  ///< And the servers that are stopped.
};

/// `answers` has the text of `encode_ranks` by node id.
JobStacks read_answers(const std::vector<membership::Member>& roster,
                       const std::map<std::string, std::string>& answers);
bool have_all_answered(const std::vector<membership::Member>& roster,
                       const std::map<std::string, std::string>& answers);

}  // namespace convoy::launch
