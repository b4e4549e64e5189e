#pragma once

// Which checkpoints are deleted, after a save and by `convoy checkpoint prune`.

#include "checkpoint/directory.h"

namespace convoy::checkpoint {

/// All that is older than the last `keep` checkpoints up to `good`, which is known to be whole, and
/// the unfinished ones before `good`. Damaged and linked ones do not count, and linked ones stay.
std::vector<Id> surplus(const Listing& listing, const Id& good, int keep,
                        const std::set<Id>& damaged);

/// A tensor's name without its rank, and without the levels that torch's wrappers add. It is the
/// same in all checkpoints of a run, even if a wrapper was turned on or off between them.
std::string lasting_name(const std::string& tensor);

struct Retention {
  std::vector<Id> to_delete;
  /// The tensors of the newest checkpoint that hold a NaN or an infinity, by lasting name, each
  /// with the last checkpoint in which it was finite. An attention mask, for example, never was.
  std::map<std::string, std::optional<Id>> not_finite;
};

/// The surplus, without those checkpoints that are the last to have some tensor finite. `newest` is
/// the manifest of `good`. Earlier manifests are read only if it has a tensor that is not finite.
Retention plan_retention(const Directory& directory, const Listing& listing, const Id& good,
                         const Manifest& newest, int keep, const std::set<Id>& damaged);

}  // namespace convoy::checkpoint
