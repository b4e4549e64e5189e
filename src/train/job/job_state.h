#pragma once

#include <convoy/job.h>

#include "train/backend/backend.h"
#include "train/state/epoch_loop.h"

namespace convoy {

struct Job::Shared {
  int local_rank;
  at::Device device;
  train::GroupPtr group;
  train::Backend* backend = dynamic_cast<train::Backend*>(group->getBackend(at::kCPU).get());

  train::SavePolicy policy;
  State tracked;
  std::shared_ptr<train::Checkpoints> checkpoints;
  std::int64_t loops_begun = 0;
  std::weak_ptr<train::EpochLoop> epochs;
};

}  // namespace convoy
