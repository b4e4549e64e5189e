#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

namespace convoy::train {

/// LibTorch's schedulers cannot be saved. Their whole state is this protected count.
struct SchedulerAccess : torch::optim::LRScheduler {
  static unsigned& count_of(torch::optim::LRScheduler& scheduler) {
    return scheduler.*&SchedulerAccess::step_count_;
  }
};

}  // namespace convoy::train
