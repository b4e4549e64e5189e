#pragma once

// Which checkpoints are deleted, after a save and by `convoy checkpoint prune`.

#include "checkpoint/directory.h"

namespace convoy::checkpoint {

/// Returns the checkpoints to delete: all that are older than the last `keep` up to `good`, which
/// is known to be intact, and the unfinished ones before `good`. Damaged and linked checkpoints do
/// not count towards `keep`, and linked ones are never deleted.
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

/// Like `surplus`, but keeps each checkpoint that is the last in which some tensor was finite.
/// `newest` is the manifest of `good`. Earlier manifests are read only if it has a non-finite
/// tensor.
Retention plan_retention(const Directory& directory, const Listing& listing, const Id& good,
                         const Manifest& newest, int keep, const std::set<Id>& damaged);

}  // namespace convoy::checkpoint
