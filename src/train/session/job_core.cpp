#include "train/session/job_core.h"

#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include "base/error.h"
#include "base/system.h"
#include "protocol/channel.h"
#include "telemetry/progress.h"
#include "train/comm/backend.h"
#include "train/embedding/trainer_role.h"
#include "train/reduce/exchange.h"

namespace convoy::train {

void JobCore::join(at::Device device, std::chrono::milliseconds timeout) {
  placement_ = read_placement(current_environment());
  device_ = device;
  timeout_ = timeout;
  checkpoints_.reset();
  if (!is_server()) protocol::report(protocol::Joined{rank(), world_size(), device.str()});
  join_servers(timeout, !policy.directory.empty());
}

void JobCore::leave() {
  if (!membership_) return;
  membership_->close();
  // An orderly shutdown of NCCL would wait for the first workers, some of which are gone.
  auto* own = dynamic_cast<ElasticProcessGroup*>(default_group_().get());
  if (own != nullptr && membership_->has_changed()) own->abort_on_device();
}

void JobCore::warn_of_unsaved_steps() const {
  if (!unsaved_->empty()) notify(std::exchange(*unsaved_, ""));
}

GroupPtr JobCore::group() const {
  GroupPtr group = default_group_();
  if (!group) fail_invalid("the default process group was destroyed. Call convoy.init again");
  return group;
}

std::pair<int, int> JobCore::rank_and_size() const {
  if (membership_) return {membership_->assignment().rank, membership_->assignment().size};
  if (placement_.joins_as) return *placement_.joins_as;
  const GroupPtr ranks = group();
  return {ranks->getRank(), ranks->getSize()};
}

void JobCore::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const at::NoGradGuard no_grad;
  if (membership_) {
    if (membership_->is_catching_up) return;
    // A CPU copy works for any device and backend, and leaves the tensor intact if a worker is
    // lost.
    const at::Tensor copy = tensor.to(at::kCPU, tensor.scalar_type(), false, true);
    const std::optional<collective::ReduceOp> own_op = supported(op, copy);
    if (!own_op)
      fail_invalid("job.all_reduce has no such operation for ", c10::toString(copy.scalar_type()));
    membership_->run_collective([&](Communicator& team) { team.all_reduce(copy, *own_op); });
    tensor.copy_(copy);
    return;
  }
  meet_at_servers();
  const GroupPtr ranks = regrouped_trainers() ? regrouped_trainers() : group();
  if (regrouped_trainers() && !tensor.is_cpu()) {  // That group has no accelerator's backend.
    std::vector on_host{tensor.to(at::kCPU)};
    ranks->allreduce(on_host, {.reduceOp = op, .asyncOp = false})->wait();
    tensor.copy_(on_host[0]);
    return;
  }
  Backend* backend = ElasticProcessGroup::backend_of(ranks);
  if (backend != nullptr && backend->all_reduce_now(tensor, op)) return;
  if (tensor.is_complex() && op != c10d::ReduceOp::SUM && op != c10d::ReduceOp::AVG)
    fail_invalid("complex tensors can only be summed or averaged");
  std::vector tensors{tensor.is_complex() ? at::view_as_real(tensor.detach()) : tensor.detach()};
  const WorkPtr work = ranks->allreduce(tensors, {.reduceOp = op, .asyncOp = false});
  Exchange::finish(work, tensor.device());
}

void JobCore::barrier() {
  if (membership_) return all_reduce(at::zeros({1}), c10d::ReduceOp::SUM);
  if (meet_at_servers()) return;
  const GroupPtr ranks = group();
  if (Backend* backend = ElasticProcessGroup::backend_of(ranks))
    return await(backend->barrier({.asyncOp = false}));
  if (const WorkPtr work = ranks->barrier()) work->wait();
}

void JobCore::check_can_track() const {
  if (active_range())
    fail_invalid("job.track must come before the loop, which has already loaded the state");
}

std::unique_ptr<TrainingSession> JobCore::next_session(std::optional<double> save_interval) {
  if (active_range()) fail_invalid("another loop of this job is still running");
  return std::make_unique<TrainingSession>(loops_begun_++, policy, save_interval, device_,
                                           unsaved_);
}

const std::shared_ptr<Checkpoints>& JobCore::open_checkpoints() {
  if (membership_) {
    fail_invalid(
        "job.epochs and job.batches cannot follow job.steps, after which the ranks may be others");
  }
  // Reusing the last loop's Checkpoints object avoids connecting the ranks again.
  if (!checkpoints_ || checkpoints_->url() != policy.directory ||
      checkpoints_->keep() != policy.options.keep) {
    checkpoints_ = std::make_shared<Checkpoints>(policy.directory, policy.options,
                                                 is_catching_up() ? GroupPtr() : group());
    if (is_catching_up()) checkpoints_->loads_as = rank_and_size();
  }
  return checkpoints_;
}

std::optional<EpochLoop::Place> JobCore::peek_epochs(std::int64_t batch_size) {
  Checkpoints& checkpoints = *open_checkpoints();
  checkpoints.resume_from = policy.resume_from;
  const std::optional<checkpoint::Manifest> manifest = checkpoints.peek();
  return manifest ? EpochLoop::place_in(*manifest, loops_begun_, world_size(), batch_size)
                  : std::nullopt;
}

std::shared_ptr<EpochLoop> JobCore::begin_epochs(std::int64_t count,
                                                 std::optional<double> save_interval,
                                                 StateAdapter adapter,
                                                 bool restores_when_finished) {
  std::unique_ptr<TrainingSession> session = next_session(save_interval);
  session->restores_when_finished = restores_when_finished;
  // A worker that joins a live job has only the set-up to run: the team is past this loop.
  const bool is_skipped = placement_.joins_as.has_value();
  const auto checkpoints = policy.directory.empty() ? nullptr : open_checkpoints();
  if (!is_skipped) session->checkpoints = checkpoints;
  auto loop =
      std::make_shared<EpochLoop>(std::move(session), count, std::move(adapter), is_skipped);
  epochs_ = loop;
  return loop;
}

std::shared_ptr<StepLoop> JobCore::begin_steps(const StepLoop::Options& options,
                                               StateAdapter adapter, StepLoop::Model model) {
  std::unique_ptr<TrainingSession> session = next_session(options.save_interval);
  const bool is_sharded = model.sharding.has_value();
  if (is_sharded && membership_ && membership_->can_regroup()) {
    fail_invalid(
        "job.steps cannot train a sharded model after an unsharded one, since workers may have "
        "come and gone. Shard the model before the first loop, or use two jobs");
  }
  if (!membership_)
    membership_ =
        std::make_shared<GroupMembership>(placement_, group(), device_, timeout_, is_sharded);
  if (auto* own = dynamic_cast<ElasticProcessGroup*>(default_group_().get()))
    own->follow(membership_);
  auto loop = std::make_shared<StepLoop>(std::move(session), options, membership_, group(),
                                         std::move(adapter), std::move(model));
  steps_ = loop;
  return loop;
}

std::shared_ptr<EpochLoop> JobCore::running_epochs() const {
  const std::shared_ptr<EpochLoop> loop = epochs_.lock();
  return loop && !loop->is_closed() ? loop : nullptr;
}

TrainingSession* JobCore::running_session() const {
  if (const auto steps = steps_.lock(); steps && !steps->is_closed()) return &steps->session();
  const std::shared_ptr<EpochLoop> loop = running_epochs();
  return loop ? &loop->session() : nullptr;
}

SaveRequests& JobCore::running_requests(const char* caller) const {
  TrainingSession* session = running_session();
  if (session == nullptr) {
    fail_invalid(caller,
                 " belongs inside job.steps, job.batches or job.epochs. Outside a loop, "
                 "use a convoy.Checkpointer");
  }
  return session->requests;
}

void JobCore::request_save(const std::string& name) {
  if (policy.directory.empty())
    fail_invalid("job.save needs a checkpoint directory. Give --checkpoint-dir, or checkpoint_dir");
  running_requests("job.save").request(name);
}

void JobCore::log(const std::string& name, double value) {
  telemetry::own_progress().gauges.log(name, value);
  if (name != policy.keep_best) return;
  if (TrainingSession* session = running_session()) session->requests.note_logged(name, value);
}

std::optional<ActiveRange> JobCore::active_range() const {
  if (const auto steps = steps_.lock(); steps && !steps->is_closed()) {
    return ActiveRange{steps->epochs(), steps->first_epoch(), steps->epoch(),
                       steps->steps_in_epoch()};
  }
  const std::shared_ptr<EpochLoop> loop = running_epochs();
  if (!loop) return std::nullopt;
  return ActiveRange{loop->epochs(), loop->first_epoch(), loop->epoch(), loop->batches()};
}

}  // namespace convoy::train
