#pragma once

// The reaper's side, and the messages between it and the launcher.

#include <cstdint>
#include <functional>

#include "base/fd.h"

namespace convoy::launch {

enum class ReaperRequest : std::uint8_t {
  kSpawn,   ///< With three descriptors: the description, stdout, stderr. Answered by pid or -errno.
  kAdopt,   ///< A process id. Answered by whether it is a child.
  kSignal,  ///< A signal for each worker's process group.
  kWatchLease,  ///< The launcher's lease, or 0.
  /// A signal, the nanoseconds until SIGKILL, and the workers whose groups get no signal while they
  /// live. Ends with a ExitStatus of pid 0.
  kStop,
};

/// What the reaper writes to its pipe, each in one piece.
struct ExitStatus {
  std::int32_t pid = 0;
  std::int32_t wait_status = 0;
  std::int64_t peak_kibibytes = 0;
  std::int64_t time = 0;  ///< Wall clock, in microseconds.
};

/// Ends a lease whose launcher is gone. It runs in the reaper, and must have a deadline.
using Revoker = std::function<void(std::int64_t lease)>;

/// Serves orders until the launcher's end of `orders` closes. Then it kills all descendants,
/// revokes the lease that it was entrusted with, and exits.
[[noreturn]] void run_reaper(Fd orders, Fd exits, const Revoker& revoke);

}  // namespace convoy::launch
