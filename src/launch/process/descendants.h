#pragma once

#include <sys/types.h>

#include <vector>

namespace convoy::launch {

/// The children of this process's main thread, the adopted ones too. Until they are reaped their
/// ids cannot pass to other processes, so signalling them is safe.
std::vector<pid_t> children();

/// For a subreaper: kills and reaps children until none is left, which takes in every descendant.
/// Gives up after 10 s on any that the kernel cannot end.
void kill_descendants();

}  // namespace convoy::launch
