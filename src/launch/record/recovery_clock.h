#pragma once

#include "protocol/messages.h"
#include "telemetry/history.h"

namespace convoy::launch {

/// Splits one node's recovery into its phases, as pure code: from a failure until the first worker
/// that was started after it begins a step. All times are on the steady clock.
class RecoveryClock {
 public:
  /// A worker has failed or was stopped, at `step`. A failure during a recovery prolongs that one.
  void note_loss(double time, std::int64_t step);
  void note_start(int worker, double time, bool is_warm);
  void note_restore(int worker, const protocol::Restored& restored);

  /// The worker whose first step ends the recovery, once it has been started.
  [[nodiscard]] std::optional<int> worker() const {
    return present_ ? present_->worker : std::nullopt;
  }
  /// Returns the event. Without `first_step`, the recovery ends at the worker's start. In a live
  /// job, a worker that has loaded nothing got the state from a peer.
  telemetry::Note finish(std::optional<double> first_step, bool is_live);

 private:
  struct Recovery {
    double began_at = 0;
    double stopped_at = 0;
    std::int64_t reached = 0;
    std::optional<int> worker;
    double started_at = 0;
    bool is_warm = false;
    std::optional<protocol::Restored> restored;
    double load_seconds = 0;
  };

  std::optional<Recovery> present_;
};

}  // namespace convoy::launch
