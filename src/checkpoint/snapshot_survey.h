#pragma once

#include "checkpoint/peers.h"
#include "checkpoint/reading.h"
#include "net/address.h"

namespace convoy::checkpoint {

/// What a launcher holds of earlier workers.
struct LentSnapshots {
  std::vector<Snapshot> snapshots;
  /// Snapshots up to this one have made a restart fail, unless they are checkpoints.
  std::optional<Id> passed_over;
  net::Endpoint server;  ///< Where other nodes can read the snapshots. Its port is 0 if nowhere.
  std::string token;
};

/// Finds the newest snapshot of which every part is in the memory of some node.
class SnapshotSurvey {
 public:
  /// All ranks construct it together, and get the same result. With `step`, only that counts.
  SnapshotSurvey(Peers& peers, const std::string& directory,
                 const std::function<LentSnapshots()>& borrow,
                 std::optional<std::int64_t> step = std::nullopt);

  [[nodiscard]] bool is_empty() const { return highest_claim_ == 0; }
  /// Of all snapshots, whole or not. 0 if there is none.
  [[nodiscard]] std::int64_t highest_claim() const { return highest_claim_; }
  [[nodiscard]] std::optional<Id> newest_whole() const;
  /// Whether other nodes could have nothing better: the newest snapshot here is whole, or stored.
  [[nodiscard]] bool is_conclusive() const { return is_conclusive_; }
  /// Whether the node that made some part of `newest_whole` no longer has it.
  [[nodiscard]] bool needs_a_mirror() const;

  /// The parts that this rank's node has, each once.
  [[nodiscard]] std::vector<Image> local_parts(const Id& id) const;
  /// All ranks call it together. Returns the other parts of `newest_whole`.
  [[nodiscard]] std::vector<RemotePart> exchange_remote_parts(Peers& peers) const;

 private:
  /// Two generations that could not reach storage may have chosen the same Id.
  using Key = std::pair<Id, std::int64_t>;
  /// The ranks whose nodes have one part.
  struct Holders {
    std::vector<int> ranks;
    bool has_original = false;
  };

  std::vector<Image> images_;
  std::string token_;
  std::vector<net::Endpoint> servers_;  ///< By rank.
  std::int64_t highest_claim_ = 0;
  bool is_conclusive_ = false;
  std::optional<Key> chosen_;
  std::map<int, Holders> holders_;  ///< By the part of `chosen_`.
};

}  // namespace convoy::checkpoint
