#pragma once

// A scheduler sends its stop signal to every process of a job. The processes that load a worker's
// data must survive it, since the worker finishes its batch or epoch before it saves.

#include <sys/types.h>

#include <csignal>
#include <vector>

namespace convoy::train {

/// Makes a loader process ignore these signals, unless the sender is `worker`, the loader's parent
/// or the loader itself. Signals from those senders still go to the previous handler.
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
