#include <ATen/ops/zeros.h>
#include <convoy/job.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/error.h"
#include "frontend/libtorch/job_state.h"
#include "train/comm/device_backends.h"
#include "train/comm/join.h"
#include "train/embedding/trainer_role.h"
#include "train/state/launcher_reports.h"

namespace convoy {
namespace {

std::atomic<bool> joined = false;

void add_accelerator(c10d::ProcessGroup& group, at::DeviceType type,
                     std::chrono::milliseconds timeout) {
  train::disable_nccl_monitor();
  train::register_native_backends();
  const train::MakeBackend make = train::device_backend_for(type);
  const auto store = c10::make_intrusive<c10d::PrefixStore>("device", group.getStore());
  dynamic_cast<train::ElasticProcessGroup&>(group).add_device(
      type, make ? make({store, group.getRank(), group.getSize(), timeout}) : train::BackendPtr());
}

}  // namespace

bool train::has_joined() { return joined; }

int Job::rank() const { return shared_->core.rank(); }
int Job::world_size() const { return shared_->core.world_size(); }
int Job::local_rank() const { return shared_->core.local_rank(); }
at::Device Job::device() const { return shared_->core.device(); }
train::GroupPtr Job::process_group() const { return shared_->core.group(); }
bool Job::is_server() const { return shared_->core.is_server(); }
void Job::barrier() const { shared_->core.barrier(); }

at::Tensor Job::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  shared_->core.all_reduce(tensor, op);
  return tensor;
}

void Job::run_server(const ps::ServerOptions& options) const { train::run_server(options); }

void Job::log(const std::map<std::string, double>& values) const {
  for (const auto& [name, value] : values) shared_->core.log(name, value);
}

Job init(const InitOptions& options) {
  const bool is_first = !joined;
  std::optional<train::SavePolicy> policy;
  if (is_first || !options.checkpoint_dir.empty()) {
    policy =
        train::read_save_policy({options.checkpoint_dir, train::save_seconds_in(options),
                                 options.keep, options.preempt_signal, options.snapshot_budget,
                                 options.keep_every, options.keep_best, options.keep_best_mode},
                                current_environment());
    if (!policy->directory.empty()) train::report_checkpointing();
  }
  // Never destroyed: torch's own static objects may go first, and peers notice the exit anyway.
  static const Job* const job = [&] {
    const train::Placement placement = train::read_placement(current_environment());
    const at::Device device = train::take_device(placement, options.device);
    auto group = train::make_process_group(train::open_store(placement, options.timeout),
                                           placement.rank, placement.world_size, options.timeout);
    if (!device.is_cpu()) add_accelerator(*group, device.type(), options.timeout);
    auto shared =
        std::make_shared<Job::Shared>(Job::Shared{train::JobCore([group] { return group; }), {}});
    shared->core.policy = policy.value();
    shared->core.join(device, options.timeout);
    joined = true;
    return new Job(std::move(shared));
  }();
  if (is_first) std::atexit([] { job->shared_->core.warn_of_unsaved_steps(); });
  if (policy) job->shared_->core.policy = *policy;
  return *job;
}

}  // namespace convoy
