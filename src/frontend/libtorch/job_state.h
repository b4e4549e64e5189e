#pragma once

#include <convoy/job.h>

#include "train/session/job_core.h"

namespace convoy {

struct Job::Shared {
  train::JobCore core;
  State tracked;
};

namespace train {

/// Runs `action`, and exits the process on AgreedStop. An uncaught exception would look like a
/// crash, and a caught one would let the program go on.
template <typename Action>
auto or_exit(const Action& action) {
  try {
    return action();
  } catch (const AgreedStop& stop) {
    std::exit(128 + stop.signal);
  }
}

}  // namespace train

}  // namespace convoy
