#pragma once

#include "checkpoint/origin.h"
#include "checkpoint/snapshot_survey.h"

namespace convoy::checkpoint {

/// Reads and checks what a rank needs, without changing the state. Returns the action that applies
/// it.
using Stage = std::function<std::function<void()>(const Reading&)>;

struct LoadOptions {
  std::optional<std::int64_t> step;  ///< By default, the newest whole checkpoint.
  std::string resume_from;           ///< See `establish_origin`. It is empty for most runs.
  /// Gets the directory, before a checkpoint that `resume_from` chose is staged.
  std::function<void(const std::string&)> on_origin = [](const std::string&) {};
  Notes notes = [](const std::string&) {};
  /// Returns the snapshots that earlier workers left on this node. With true, it first waits until
  /// the launcher has stored them or has given up.
  std::function<LentSnapshots(bool)> snapshots = [](bool) { return LentSnapshots(); };
  /// For ranks that all need the whole state. Each then reads only some parts from storage, and
  /// passes them to this function, which returns all ranks' parts.
  std::function<std::vector<Image>(std::vector<Image>)> share_parts;
};

struct Loaded {
  std::optional<Id> id;  ///< Nothing if there is no checkpoint.
  bool from_memory = false;
  bool from_mirror = false;  ///< Some part was in memory only as another node's mirror.
  std::string origin;        ///< Its directory, if it is the checkpoint that `resume_from` chose.
  std::set<Id> damaged;      ///< The checkpoints that were skipped as damaged.
};

/// All ranks load the newest checkpoint that is whole for all of them, or else all throw.
Loaded load_newest(Peers& peers, const Directory& directory, const LoadOptions& options,
                   const Stage& stage);

}  // namespace convoy::checkpoint
