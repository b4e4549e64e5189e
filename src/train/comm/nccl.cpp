#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "train/comm/device_backends.h"

void convoy_make_nccl(const convoy::train::BackendRequest& request,
                      convoy::train::BackendPtr& backend) {
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = request.timeout;
  if (request.is_abortable) options->config.blocking = 0;
  backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(request.store, request.rank, request.size,
                                                        options);
}
