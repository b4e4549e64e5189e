#pragma once

#include <csignal>

#include "launch/snapshots/snapshot_cache.h"

namespace convoy::launch {

/// For a worker that has ended while the others go on. Kills what is left of its process group,
/// such as its loader's processes, and takes over its snapshots.
inline void clean_up_after(const Worker& worker, SnapshotCache& snapshots) {
  ::kill(-worker.pid(), SIGKILL);
  snapshots.inherit(worker.pid());
}

}  // namespace convoy::launch
