#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/fd.h"
#include "protocol/worker_phase.h"
#include "telemetry/gauges.h"
#include "telemetry/time_accounting.h"

namespace convoy::telemetry {

using protocol::WorkerPhase;

inline constexpr std::int64_t kStepsOfALoop = std::int64_t{1} << 40;

/// A page that a worker writes and its launcher reads. A report costs one store.
struct Progress {
  std::atomic<std::uint64_t> ticks;
  std::atomic<std::uint64_t> collectives;
  /// The index of the script's loop times kStepsOfALoop, plus the steps committed in it.
  std::atomic<std::int64_t> steps;
  std::atomic<std::int64_t> generation;  ///< Of the last team whose state it has had.
  std::atomic<int> rank;                 ///< In that team.
  std::atomic<WorkerPhase> phase;
  /// The launcher sets the first before a kill for `--chaos`, and the worker the second before it
  /// ends its loop. Each then looks at the other's, so no such kill comes too late to be mended.
  std::atomic<bool> is_chaos_target;
  std::atomic<bool> is_ending;
  TimeAccounting accounting;
  Gauges gauges;

  void tick() { ticks.store(ticks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }
  void begin(WorkerPhase next) {
    phase.store(next, std::memory_order_relaxed);
    tick();
  }
};

/// This process's page. The first call hands it to the launcher, if there is one.
Progress& own_progress();

/// The page behind a descriptor that a worker has sent. Null if it is none.
std::shared_ptr<Progress> map_progress(const Fd& file);

}  // namespace convoy::telemetry
