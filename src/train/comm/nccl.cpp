#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "train/comm/process_group.h"

void convoy_add_nccl(c10d::ProcessGroup& group, std::chrono::milliseconds timeout) {
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  const auto store = c10::make_intrusive<c10d::PrefixStore>("cuda/", group.getStore());
  group.setBackend(c10::kCUDA, c10d::ProcessGroup::NCCL,
                   c10::make_intrusive<c10d::ProcessGroupNCCL>(store, group.getRank(),
                                                               group.getSize(), options));
}
