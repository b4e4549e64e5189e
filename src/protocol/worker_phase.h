#pragma once

#include <cstdint>

namespace convoy::protocol {

/// What a worker is doing, which decides how long it may show no progress.
enum class WorkerPhase : std::uint8_t {
  kSettingUp,
  kFirstSteps,  ///< They may compile kernels or start loaders.
  kStep,
  kBetweenSteps,  ///< The script's own code after a commit, such as an evaluation.
  kWaiting,       ///< For other workers. It ticks all the while.
  kStoring,       ///< Saving or loading, under the storage's deadlines.
  kLeft,          ///< The script has left the loop early.
  kFinished,      ///< The loop has run to its end.
};

}  // namespace convoy::protocol
