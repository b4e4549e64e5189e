#pragma once

// The reaper's side, and the messages between it and the launcher.

#include <cstdint>
#include <functional>

#include "base/fd.h"

namespace convoy::launch {

enum class ReaperRequest : std::uint8_t {
  /// Comes with three descriptors: a ProcessSpec's file, stdout and stderr. The answer is the pid
  /// or -errno.
  kSpawn,
  kAdopt,       ///< A process id. Answered by whether it is a child.
  kSignal,      ///< A signal for each worker's process group.
  kKeep,        ///< A process group that signals and stops leave alone, or 0.
  kWatchLease,  ///< The launcher's lease, or 0.
  /// Carries a signal, the nanoseconds until SIGKILL, and the workers whose process groups get no
  /// signal while those workers live. An ExitStatus with pid 0 reports that the stop is complete.
  kStop,
};

/// The record that the reaper writes to its pipe when a process ends, always in a single write.
struct ExitStatus {
  std::int32_t pid = 0;
  std::int32_t wait_status = 0;
  std::int64_t peak_kibibytes = 0;
  std::int64_t time = 0;  ///< Wall clock, in microseconds.
};

/// Ends a lease whose launcher is gone. It runs in the reaper, and must have a deadline.
using Revoker = std::function<void(std::int64_t lease)>;

/// Serves requests until the launcher's end of `requests` closes. Then it kills all descendants,
/// revokes the lease from kWatchLease, and exits.
[[noreturn]] void run_reaper(Fd requests, Fd exits, const Revoker& revoke);

}  // namespace convoy::launch
