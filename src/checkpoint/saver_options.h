#pragma once

#include "checkpoint/directory_lock.h"
#include "checkpoint/snapshot.h"

namespace convoy::checkpoint {

struct SaverOptions {
  int keep = 3;
  std::optional<std::uint64_t> memory_limit;
  int neighbours = 1;  ///< How many ranks share this machine's memory.
  std::string run;
  std::int64_t generation = 0;
  std::int64_t least_claim = 1;
  /// The job has a whole snapshot to resume from, so it starts without waiting for its claim.
  bool resumes_from_memory = false;

  Notes notes = [](const std::string&) {};
  /// Called with the descriptor of each snapshot, before its first use.
  std::function<void(int)> on_snapshot = [](int) {};
  /// Called, perhaps on another thread, with the descriptor of a sealed snapshot that is to be
  /// mirrored. Empty where there are no mirrors.
  std::function<void(int)> mirror;
  /// Called once, when all ranks have a snapshot of their own and no longer need earlier workers'.
  std::function<void()> on_whole = [] {};
  /// Called on another thread for each committed save, with the time that storing it took.
  std::function<void(const Label&, Duration)> on_stored = [](const Label&, Duration) {};
};

}  // namespace convoy::checkpoint
