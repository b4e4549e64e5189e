#pragma once

// How saves of tables name each other, and how a trainers' checkpoint names its save.

#include "checkpoint/reading.h"

namespace convoy::ps {

/// The folder of the saves, inside the trainers' directory.
inline constexpr const char* kTablesFolder = "tables";
/// The tensor in the trainers' checkpoint that holds the claim, sequence and step of the save.
inline constexpr const char* kTablesName = "convoy.tables";

/// What a save's manifest has as its state.
struct Lineage {
  /// Random. A name could also be that of a save in a directory that was deleted.
  std::string stamp;
  std::optional<checkpoint::Id> parent;  ///< Of an incremental save.

  [[nodiscard]] std::string encode() const;
};

bool is_save_of_tables(const checkpoint::Manifest& manifest);

/// Throws Damage, or a mismatch for a checkpoint of something else.
Lineage lineage_of(const checkpoint::Directory& directory, const checkpoint::Id& id);

/// From a full save to this one, through those that build on it. Throws as `lineage_of` does.
std::vector<checkpoint::Id> chain_of(const checkpoint::Directory& directory, checkpoint::Id id);

std::optional<checkpoint::Id> save_with_stamp(const checkpoint::Directory& directory,
                                              const std::string& stamp);

/// Nothing for the checkpoint of a job without servers.
std::optional<checkpoint::Id> save_named_by(const checkpoint::Reading& reading);

}  // namespace convoy::ps
