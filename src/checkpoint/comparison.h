#pragma once

// Finds out what the ranks hold differently, so that a save keeps each rank's own.

#include <array>

#include "checkpoint/contents.h"

namespace convoy::checkpoint {

/// Ranks exchange a checksum of each tensor that several of them hold. A full comparison reads all
/// bytes. It runs at the first save, at every tenth, and whenever the set of tensors has changed.
/// Other saves read only a sample of each large tensor, and store for each rank whatever has
/// differed since the last full comparison. Snapshots and checkpoints are counted separately.
class RankComparison {
 public:
  /// All ranks call it together, with states of one structure, whose checksum is `structure`. It
  /// settles which rank stores each tensor, and adds the plain values that differ from rank 0's to
  /// this rank's own. Returns the names of this rank's tensors in which some ranks differ.
  std::vector<std::string> run(Peers& peers, Contents& contents, std::uint64_t structure,
                               bool is_checkpoint);

 private:
  std::uint64_t structure_ = 0;
  /// Since the structure changed: the snapshots, and the checkpoints.
  std::array<std::uint64_t, 2> saves_{};
  std::set<std::string> differing_;
};

/// The checksum of each top-level entry of a manifest's `state`, by its key as JSON.
std::map<std::string, std::uint64_t> entry_checksums(const std::string& state);

/// A manifest's `state` as one rank saved it, given that rank's `own`.
std::string state_of_rank(const std::string& state, const std::string& own);

/// The top-level entries of which some rank has saved other plain values than rank 0.
std::set<std::string> entries_that_differ(const Manifest& manifest);

}  // namespace convoy::checkpoint
