#pragma once

#include "telemetry/progress.h"

namespace convoy::train {

/// While it lives, the launcher takes this worker to be doing that.
class PhaseScope {
 public:
  explicit PhaseScope(telemetry::WorkerPhase phase) { telemetry::own_progress().begin(phase); }
  PhaseScope(const PhaseScope&) = delete;
  PhaseScope& operator=(const PhaseScope&) = delete;
  ~PhaseScope() { telemetry::own_progress().begin(before_); }

 private:
  telemetry::WorkerPhase before_ = telemetry::own_progress().phase;
};

}  // namespace convoy::train
