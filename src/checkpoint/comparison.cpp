#include "checkpoint/comparison.h"

#include <algorithm>
#include <unordered_map>

#include "base/checksum.h"
#include "base/error.h"
#include "base/wire.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {
namespace {

/// In a rank's `own`: the top-level entries that stand in place of rank 0's, by their keys as JSON.
/// A null member of such an entry's node is the same as rank 0's.
constexpr const char* kOwnEntries = "convoy.entries";
constexpr std::uint64_t kSavesPerFullComparison = 10;
/// A state up to this size is compared in full at every save.
constexpr std::uint64_t kSmallState = std::uint64_t{8} << 20;

/// Equal on the ranks that hold the same elements of the same tensor.
std::uint64_t key_of(const TensorInfo& tensor) {
  return checksum_of(
      concat(tensor.name, shape_text(tensor.box.offsets), ' ', shape_text(tensor.box.shape)));
}

std::map<std::string, Json> entries_of(const std::string& state) {
  return read_json(state, "the state", [](Json root) {
    std::map<std::string, Json> entries;
    if (!root.contains("dict")) return entries;
    for (Json& pair : root.at("dict")) entries[json_text(pair.at(0))] = std::move(pair.at(1));
    return entries;
  });
}

/// Whether a tensor is still the script's first one depends on the shards that a worker has run,
/// and on its loads. That is no difference between values.
void erase_replacements(Json& node) {
  if (node.is_object()) {
    node.erase("change");
    node.erase("replaced");
    node.erase("repointed");
  }
  for (Json& member : node) {
    if (member.is_structured()) erase_replacements(member);
  }
}

/// By the keys of a node, or under "" for one that has none.
Json member_checksums(const Json& node) {
  if (!node.is_object()) return {{"", checksum_of(json_text(node))}};
  Json checksums = Json::object();
  for (const auto& [name, member] : node.items()) checksums[name] = checksum_of(json_text(member));
  return checksums;
}

/// All ranks call it together, once they know that their plain values differ.
void keep_own_entries(Peers& peers, Values& values) {
  std::map<std::string, Json> entries = entries_of(values.state);
  Json checksums = Json::object();
  for (const auto& [key, node] : entries) checksums[key] = member_checksums(node);
  const Json first = Json::parse(peers.gather(peers.rank() == 0 ? json_text(checksums) : "")[0]);
  Json own = Json::parse(values.own);
  for (auto& [key, node] : entries) {
    const Json theirs = first.value(key, Json::object());
    if (theirs == checksums.at(key)) continue;
    // A model's long list of tensors is not repeated for the sake of one counter beside it.
    for (const auto& [name, checksum] : checksums.at(key).items()) {
      if (theirs.value(name, Json()) == checksum) node[name] = nullptr;
    }
    own[kOwnEntries][key] = std::move(node);
  }
  values.own = json_text(own);
}

Json with_members_of(Json node, const Json& first) {
  if (!node.is_object()) return node;
  for (const auto& [name, member] : node.items()) {
    if (member.is_null()) member = first.at(name);
  }
  return node;
}

/// What the ranks that hold one box have said of it.
struct Holders {
  std::optional<int> first;
  std::uint64_t checksum = 0;  ///< The first one's.
  bool differ = false;
};

}  // namespace

std::vector<std::string> RankComparison::run(Peers& peers, Contents& contents,
                                             std::uint64_t structure, bool is_checkpoint) {
  if (std::exchange(structure_, structure) != structure) saves_ = {};
  std::vector<TensorInfo>& tensors = contents.tensors;
  std::vector<std::size_t> compared;
  std::uint64_t bytes = 0;  // Of whole tensors, so that all ranks get the same sum.
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const TensorInfo& tensor = tensors[index];
    if (tensor.comparison == Comparison::kNone || !tensor.tied_to.empty()) continue;
    if (!is_further_box(tensor.name)) bytes += volume_of(tensor.whole) * size_of(tensor.dtype);
    if (!is_kept_for_each_rank(tensor) && tensor.sharing != Sharing::kShardElsewhere)
      compared.push_back(index);
  }
  const std::uint64_t number = saves_.at(is_checkpoint ? 1 : 0)++;
  const bool is_full = number % kSavesPerFullComparison == 0 || bytes <= kSmallState;
  if (is_full) differing_.clear();

  std::vector<std::uint64_t> checksums;
  const std::vector<std::string> reports = peers.together([&] {
    const auto is_apart = [&](std::size_t index) {
      return tensors[index].comparison == Comparison::kAlwaysDiffers ||
             differing_.contains(tensors[index].name);
    };
    std::vector<std::size_t> hashed = compared;
    std::erase_if(hashed, is_apart);
    const std::vector<std::uint64_t> sums =
        contents.checksums(hashed, is_full ? std::nullopt : std::optional(number));
    auto next = sums.begin();
    WireWriter out;
    out.count(checksum_of(contents.values.state)).count(compared.size());
    for (const std::size_t index : compared) {
      checksums.push_back(is_apart(index) ? peers.rank() : *next++);
      out.count(key_of(tensors[index])).count(checksums.back());
    }
    return out.bytes();
  });

  std::unordered_map<std::uint64_t, Holders> holders;
  for (const std::size_t index : compared) holders[key_of(tensors[index])];
  std::set<std::int64_t> states;
  for (int rank = 0; rank < peers.size(); ++rank) {
    WireReader in(reports[rank]);
    states.insert(in.integer());
    for (std::int64_t left = in.integer(); left > 0; --left) {
      const auto found = holders.find(in.integer());
      const auto checksum = static_cast<std::uint64_t>(in.integer());
      if (found == holders.end()) continue;
      if (!found->second.first) found->second = {rank, checksum};
      found->second.differ |= found->second.checksum != checksum;
    }
  }
  if (states.size() > 1) keep_own_entries(peers, contents.values);

  std::vector<std::string> names;
  std::set<std::string> own;
  for (std::size_t i = 0; i < compared.size(); ++i) {
    TensorInfo& tensor = tensors[compared[i]];
    const Holders& all = holders.at(key_of(tensor));
    if (is_shard(tensor.sharing))
      tensor.sharing = all.first == peers.rank() ? Sharing::kShard : Sharing::kShardCopy;
    tensor.ranks_differ = all.differ;
    if (all.differ) differing_.insert(tensor.name);
    if (all.checksum != checksums[i]) own.insert(tensor_name_of(tensor.name));
    if (all.differ && tensor.comparison == Comparison::kChecksum &&
        tensor.sharing != Sharing::kBuffer && !is_further_box(tensor.name)) {
      names.push_back(tensor.name);
    }
  }
  // A rank reads all its boxes of a tensor under one name, so it keeps all of them or none.
  for (const std::size_t index : compared)
    tensors[index].keeps_own = own.contains(tensor_name_of(tensors[index].name));
  return names;
}

std::map<std::string, std::uint64_t> entry_checksums(const std::string& state) {
  std::map<std::string, std::uint64_t> checksums;
  for (auto& [key, node] : entries_of(state)) {
    erase_replacements(node);
    checksums[key] = checksum_of(json_text(node));
  }
  return checksums;
}

std::string state_of_rank(const std::string& state, const std::string& own) {
  const Json entries = read_json(own, "a rank's values",
                                 [](const Json& all) { return all.value(kOwnEntries, Json()); });
  if (entries.is_null()) return state;
  return read_json(state, "the state", [&](Json root) {
    // The rank may also have keys that rank 0 lacks.
    Json left = entries;
    for (Json& pair : root.at("dict")) {
      const std::string key = json_text(pair.at(0));
      if (left.erase(key) > 0) pair.at(1) = with_members_of(entries.at(key), pair.at(1));
    }
    for (const auto& [key, node] : left.items())
      root.at("dict").push_back(Json::array({Json::parse(key), node}));
    return json_text(root);
  });
}

std::set<std::string> entries_that_differ(const Manifest& manifest) {
  std::set<std::string> keys;
  for (const Part& part : manifest.parts) {
    read_json(part.own, "a rank's values", [&](const Json& own) {
      if (!own.contains(kOwnEntries)) return;
      for (const auto& [key, node] : own.at(kOwnEntries).items()) keys.insert(key);
    });
  }
  return keys;
}

}  // namespace convoy::checkpoint
