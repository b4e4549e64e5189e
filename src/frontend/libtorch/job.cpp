#include <ATen/ops/zeros.h>
#include <convoy/job.h>

#include <atomic>

#include "base/error.h"
#include "frontend/libtorch/job_state.h"
#include "ps/role.h"
#include "telemetry/progress.h"
#include "train/comm/join.h"
#include "train/embedding/embedding_session.h"
#include "train/reduce/exchange.h"
#include "train/state/launcher_reports.h"

namespace convoy {
namespace {
std::atomic<bool> joined = false;
}

bool train::has_joined() { return joined; }

int Job::rank() const {
  if (shared_->membership) return shared_->membership->place().rank;
  return shared_->joins_as ? shared_->joins_as->first : shared_->group->getRank();
}

int Job::world_size() const {
  if (shared_->membership) return shared_->membership->place().size;
  return shared_->joins_as ? shared_->joins_as->second : shared_->group->getSize();
}

int Job::local_rank() const { return shared_->local_rank; }
at::Device Job::device() const { return shared_->device; }
train::GroupPtr Job::process_group() const { return shared_->group; }

at::Tensor Job::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  if (shared_->membership) {
    shared_->membership->all_reduce(tensor, op);
    return tensor;
  }
  train::meet_at_servers();
  if (shared_->backend->all_reduce_now(tensor, op)) return tensor;
  std::vector tensors{tensor.detach()};
  train::Exchange::finish(shared_->group->allreduce(tensors, {.reduceOp = op, .asyncOp = false}),
                          tensor.device());
  return tensor;
}

void Job::barrier() const {
  if (shared_->membership)
    return shared_->membership->all_reduce(at::zeros({1}), c10d::ReduceOp::SUM);
  if (train::meet_at_servers()) return;
  train::await(shared_->backend->barrier({.asyncOp = false}));
}

bool Job::is_server() const { return ps::is_server(current_environment()); }
void Job::run_server(const ps::ServerOptions& options) const { train::run_server(options); }

void Job::log(const std::map<std::string, double>& values) const {
  for (const auto& [name, value] : values) telemetry::own_progress().gauges.log(name, value);
}

Job init(const InitOptions& options) {
  const bool is_first = !joined;
  std::optional<train::SavePolicy> policy;
  if (is_first || !options.checkpoint_dir.empty()) {
    policy = train::read_save_policy({options.checkpoint_dir, train::save_seconds_in(options),
                                      options.keep, options.preempt_signal},
                                     current_environment());
    if (!policy->directory.empty()) train::report_checkpointing();
  }
  // Never destroyed: torch's own static objects may go first, and peers notice the exit anyway.
  static const Job* const job = [&] {
    const train::Placement placement = train::read_placement(current_environment());
    const at::Device device = train::take_device(placement, options.device);
    auto group = train::make_process_group(train::open_store(placement, options.timeout),
                                           placement.rank, placement.world_size, options.timeout);
    if (device.is_cuda()) train::add_nccl(*group, options.timeout);
    if (!placement.is_server) train::report_joined(placement.rank, placement.world_size, device);
    train::join_servers(options.timeout);
    joined = true;
    return new Job(std::make_shared<Job::Shared>(
        Job::Shared{placement.local_rank, device, group, options.timeout, placement.joins_as}));
  }();
  if (policy) job->shared_->policy = *policy;
  return *job;
}

}  // namespace convoy
