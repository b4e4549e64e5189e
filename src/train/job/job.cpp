#include <convoy/job.h>

#include <atomic>

#include "base/error.h"
#include "train/backend/backend.h"
#include "train/job/join.h"
#include "train/parallel/exchange.h"

namespace convoy {
namespace {
std::atomic<bool> joined = false;
}

bool train::has_joined() { return joined; }

struct Job::State {
  int local_rank;
  at::Device device;
  train::GroupPtr group;
  train::Backend* backend = dynamic_cast<train::Backend*>(group->getBackend(at::kCPU).get());
};

int Job::rank() const { return state_->group->getRank(); }
int Job::world_size() const { return state_->group->getSize(); }
int Job::local_rank() const { return state_->local_rank; }
at::Device Job::device() const { return state_->device; }
train::GroupPtr Job::process_group() const { return state_->group; }

at::Tensor Job::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  if (state_->backend->all_reduce_now(tensor, op)) return tensor;
  std::vector tensors{tensor.detach()};
  train::Exchange::finish(state_->group->allreduce(tensors, {.reduceOp = op, .asyncOp = false}),
                          tensor.device());
  return tensor;
}

void Job::barrier() const { train::await(state_->backend->barrier({.asyncOp = false})); }

Job init(const InitOptions& options) {
  // Never destroyed: torch's own static objects may go first, and peers notice the exit anyway.
  static const Job* const job = [&] {
    const train::Placement placement = train::read_placement(current_environment());
    const at::Device device = train::take_device(placement, options.device);
    auto group = train::make_process_group(train::open_store(placement, options.timeout),
                                           placement.rank, placement.world_size, options.timeout);
    if (device.is_cuda()) train::add_nccl(*group, options.timeout);
    train::report_joined(placement.rank, placement.world_size, device);
    joined = true;
    return new Job(std::make_shared<Job::State>(Job::State{placement.local_rank, device, group}));
  }();
  return *job;
}

}  // namespace convoy
