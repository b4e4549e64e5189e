#pragma once

#include <cstdint>
#include <optional>

namespace convoy {

struct CheckpointOptions {
  /// How many checkpoints stay. Older ones are deleted after each save.
  int keep = 3;
  /// The bytes that this rank's two snapshots may take. By default the ranks of a machine share
  /// half of its free memory. With room for none, `save` returns once the checkpoint is stored.
  std::optional<std::uint64_t> memory_limit = std::nullopt;
};

}  // namespace convoy
