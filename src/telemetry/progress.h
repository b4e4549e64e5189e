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

/// A page of shared memory that a worker writes and its launcher reads. A report is one atomic
/// store.
struct Progress {
  std::atomic<std::uint64_t> ticks;
  std::atomic<std::uint64_t> collectives;
  /// The index of the script's loop times kStepsOfALoop, plus the steps committed in it.
  std::atomic<std::int64_t> steps;
  /// The last generation in which the worker got the team's state.
  std::atomic<std::int64_t> generation;
  std::atomic<int> rank;  ///< In that generation.
  std::atomic<WorkerPhase> phase;
  /// The launcher sets `is_chaos_target` before a kill for `--chaos`, and the worker sets
  /// `is_ending` before it ends its loop. Each side then reads the other's flag, so such a kill
  /// never comes too late for the job to recover.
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

/// Returns this process's page. The first call sends it to the launcher, if there is one.
Progress& own_progress();

/// Maps the page whose descriptor a worker has sent. Returns null if the file is not such a page.
std::shared_ptr<Progress> map_progress(const Fd& file);

}  // namespace convoy::telemetry
