#pragma once

#include "telemetry/progress.h"

namespace convoy::train {

/// Reports `phase` to the launcher while this object lives, and then restores the previous phase.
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
