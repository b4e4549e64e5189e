#pragma once

// A scheduler sends its stop signal to every process of a job. The processes that load a worker's
// data must survive it, since the worker finishes its batch or epoch before it saves.

#include <sys/types.h>

#include <csignal>
#include <vector>

namespace convoy::train {

/// For a loader process: from now on it ignores these signals, unless they come from `worker`, from
/// its parent or from itself. Those still go to the handler that the signal had before.
void ignore_signals_from_others(const std::vector<int>& signals, pid_t worker);

/// Blocks signals in the calling thread while it lives. A process that is forked meanwhile starts
/// with them blocked.
class BlockedSignals {
 public:
  explicit BlockedSignals(const std::vector<int>& signals);
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals();

 private:
  sigset_t previous_{};
};

}  // namespace convoy::train
