#pragma once

#include <convoy/job.h>

#include "train/comm/backend.h"
#include "train/session/epoch_loop.h"
#include "train/session/step_loop.h"

namespace convoy {

struct Job::Shared {
  int local_rank;
  at::Device device;
  train::GroupPtr group;
  Duration timeout;
  std::optional<std::pair<int, int>> joins_as;
  train::Backend* backend = dynamic_cast<train::Backend*>(group->getBackend(at::kCPU).get());

  train::SavePolicy policy;
  State tracked;
  std::shared_ptr<train::Checkpoints> checkpoints;
  std::int64_t loops_begun = 0;
  std::weak_ptr<train::EpochLoop> epochs;
  std::shared_ptr<train::GroupMembership> membership;  ///< From the first `job.steps` on.
  std::weak_ptr<train::StepLoop> steps;
};

namespace train {

/// An exception would be taken for a crash, and one that is caught would let the program go on.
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
