#include "train/session/unchanged_tensors.h"

#include "base/checksum.h"
#include "base/wire.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

/// A smaller tensor costs less to send than to ask about.
constexpr std::uint64_t kWorthComparing = std::uint64_t{64} << 10;

struct Candidate {
  std::size_t index = 0;
  std::int64_t key = 0;  ///< Of its type, its shape and its elements.
};

std::vector<Candidate> with_keys(Captured& own, const std::vector<std::size_t>& indices,
                                 std::optional<std::uint64_t> sample_seed) {
  const std::vector<std::uint64_t> sums = own.checksums(indices, sample_seed);
  std::vector<Candidate> candidates;
  candidates.reserve(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const checkpoint::TensorInfo& tensor = own.tensors[indices[i]];
    const std::uint64_t key =
        checksum_of(concat(tensor.dtype, checkpoint::shape_text(tensor.whole), sums[i]));
    candidates.push_back({indices[i], static_cast<std::int64_t>(key)});
  }
  return candidates;
}

/// Returns the keys that the source and every receiver have.
std::set<std::int64_t> common_keys(GroupMembership& membership, const std::vector<Candidate>& own,
                                   int source, const std::vector<bool>& receivers) {
  WireWriter out;
  out.count(own.size());
  for (const Candidate& candidate : own) out.integer(candidate.key);
  const std::vector<std::string> texts = membership.gather(SyncPoint::kState, out.bytes(), true);
  const auto keys_of = [&](std::size_t rank) {
    std::set<std::int64_t> keys;
    WireReader in(texts[rank]);
    for (std::size_t left = in.count(); left > 0; --left) keys.insert(in.integer());
    return keys;
  };
  std::set<std::int64_t> common = keys_of(source);
  for (std::size_t rank = 0; rank < texts.size() && !common.empty(); ++rank) {
    if (!receivers[rank]) continue;
    std::erase_if(common, [keys = keys_of(rank)](std::int64_t key) { return !keys.contains(key); });
  }
  return common;
}

}  // namespace

void capture_own_tensors(const std::vector<at::Tensor>& tensors, Captured* captured) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && has_plain_memory(tensor) && stored_name_of(tensor.scalar_type()))
      captured->add(concat(captured->tensors.size()), tensor, checkpoint::Sharing::kBuffer);
  }
}

std::vector<UnchangedTensor> find_unchanged(GroupMembership& membership, Captured& own, int source,
                                            const std::vector<bool>& receivers) {
  const int rank = membership.assignment().rank;
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < own.tensors.size(); ++index) {
    const checkpoint::TensorInfo& tensor = own.tensors[index];
    if ((rank == source || receivers[rank]) && tensor.tied_to.empty() &&
        tensor.sharing != checkpoint::Sharing::kOwn &&
        checkpoint::volume_of(tensor.whole) * checkpoint::size_of(tensor.dtype) >= kWorthComparing)
      indices.push_back(index);
  }

  // A few elements rule out the trained tensors. Only the others are then read whole.
  std::vector<Candidate> candidates;
  for (const auto sample_seed : {std::optional<std::uint64_t>(0), std::optional<std::uint64_t>()}) {
    candidates = with_keys(own, indices, sample_seed);
    const std::set<std::int64_t> common = common_keys(membership, candidates, source, receivers);
    if (common.empty()) return {};
    std::erase_if(candidates, [&](const Candidate& each) { return !common.contains(each.key); });
    indices.clear();
    for (const Candidate& candidate : candidates) indices.push_back(candidate.index);
  }

  WireWriter out;
  std::map<std::int64_t, std::size_t> by_key;
  for (const auto& [index, key] : candidates) {
    by_key[key] = index;
    if (rank == source) out.flag(true).text(own.tensors[index].name).integer(key);
  }
  const std::string names =
      membership.gather(SyncPoint::kState, out.flag(false).bytes(), true)[source];
  std::vector<UnchangedTensor> unchanged;
  for (WireReader in(names); in.flag();) unchanged.push_back({in.text(), by_key[in.integer()]});
  return unchanged;
}

}  // namespace convoy::train
