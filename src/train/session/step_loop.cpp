#include "train/session/step_loop.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <cmath>
#include <set>

#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "telemetry/progress.h"
#include "train/comm/group_membership.h"
#include "train/compat/tensors.h"
#include "train/reduce/reducer.h"
#include "train/state/random.h"

namespace convoy::train {
namespace {

using telemetry::WorkerPhase;

constexpr std::int64_t kFirstSteps = 3;
/// Replicas are compared at most every 2 s, and rarely enough to take at most 1/200 of the time.
constexpr Duration kShortestComparePause = 2s;
constexpr int kTimesTheComparison = 200;

struct Signalled : std::exception {};

}  // namespace

StepLoop::StepLoop(std::unique_ptr<TrainingSession> session, const Options& options,
                   std::shared_ptr<GroupMembership> membership, const GroupPtr& group,
                   StateAdapter adapter, Model model)
    : session_(std::move(session)),
      options_(options),
      plan_(options.data),
      membership_(std::move(membership)),
      model_(std::move(model)),
      group_(model_.sharding ? group : GroupPtr()),
      state_(*session_, plan_, options.threads, std::move(adapter), model_.sharding.has_value()),
      sync_(*session_, *membership_, state_, [this] { return model_.tensors(); }),
      steps_before_(session_->loop() * telemetry::kStepsOfALoop),
      busy_before_(telemetry::own_time_accounting().busy()) {
  if (options.threads < 1)
    fail_invalid("job.steps: threads must be at least 1, not ", options.threads);
  if (options.max_steps.value_or(0) < 0 || options.max_skipped_in_a_row < 0)
    fail_invalid("job.steps: max_steps and max_skipped_in_a_row must be 0 or more");
  if (model_.parameters.empty())
    fail_invalid(
        "job.steps has no model to train. Call job.track with the model and the optimizer first");
  const bool has_accelerator = !session_->device().is_cpu() || !accelerators().empty();
  kernels_.emplace(options.threads, options.deterministic && has_accelerator);
  session_->begin();
  membership_->enter_loop();
  Reducer::pause_all();
  membership_->before_closing = [this] {
    replica_sum_.reset();
    sharded_sum_.reset();
    sync_.end_transfer();
    is_synchronized_ = false;
  };
  telemetry::own_progress().is_ending = false;
}

std::vector<at::Device> StepLoop::accelerators() const {
  std::vector<at::Device> devices;
  for (const at::Tensor& tensor : model_.parameters) {
    if (!tensor.is_cpu() && std::ranges::count(devices, tensor.device()) == 0)
      devices.push_back(tensor.device());
  }
  return devices;
}

void StepLoop::close() {
  if (std::exchange(stage_, Stage::kClosed) == Stage::kClosed) return;
  if (const std::int64_t saved = sync_.saves().last_step();
      !has_finished_ && sync_.saves().is_saver() &&
      state_.step > std::max<std::int64_t>(saved, 0)) {
    session_->note_unsaved(concat("step ", state_.step), saved,
                           "In place of break, give job.steps max_steps, or call job.stop(). Both "
                           "save first, unless a break follows");
  }
  updated_.clear();
  clear_gradients();
  std::exchange(membership_->before_closing, nullptr)();
  sync_.saves().close();
  model_ = {};
  state_.release_adapter();
  group_.reset();
  membership_->leave_loop();
  kernels_.reset();
  telemetry::own_time_accounting().leave_loop();
  telemetry::own_progress().is_ending = true;
  telemetry::own_progress().begin(membership_->is_catching_up ? WorkerPhase::kSettingUp
                                  : has_finished_             ? WorkerPhase::kFinished
                                                              : WorkerPhase::kLeft);
  session_->end();
}

bool StepLoop::next() {
  if (stage_ == Stage::kClosed) return false;
  // A script that has caught TeamChanged may skip the rest of the step. This drops it.
  if (stage_ == Stage::kInStep && !membership_->is_connected()) reduce(nullptr, {});
  if (stage_ == Stage::kInStep)
    fail_invalid("step ", index_,
                 " was not committed. To make no update, call step.commit() with no optimizer");
  if (!outcome_) state_.drop_requests();  // The script makes them again when the step comes again.
  while (true) {
    try {
      settle();
      if (first_index_ < 0) {
        first_index_ = std::max<std::int64_t>(state_.step, 0);
        first_epoch_ = state_.epoch();
      }
      if (!sync_.is_passed() && !is_done()) break;
      if (!sync_.is_passed()) end_together();
      has_finished_ = true;
      close();
      return false;
    } catch (const TeamLost&) {
      membership_->close();
    }
  }
  begin_step();
  return true;
}

/// Returns once this worker is in a team, and has its state. May throw TeamLost.
void StepLoop::settle() {
  if (membership_->is_connected() && is_synchronized_) {
    // Under FSDP2, a request of only some workers would leave the others in a collective.
    SaveRequests& requests = session_->requests;
    if (requests.follows_a_number() || state_.is_sharded())
      requests.pool(membership_->gather(SyncPoint::kSave, requests.encode_pending(), true));
    follow_requests();
    follow_decision();
  }
  if (!membership_->is_connected()) regroup(true);
  // A worker that is still pulling the state would hold up the others' connection.
  const auto connect = [this] {
    Communicator& ranks = membership_->communicator();
    if (state_.is_sharded() || ranks.on_one_machine()) return;
    if (!membership_->attempt(
            [&] { ranks.connect(model_.parameters[0].device(), Channel::kGradients); }))
      throw TeamLost();
  };
  if (!is_synchronized_) {
    sync_.synchronize(false, connect);
    is_synchronized_ = true;
    membership_->has_idle_workers = false;
    if (sync_.is_passed()) return;
    follow_requests();
  }
  telemetry::own_progress().rank = membership_->assignment().rank;
  telemetry::own_progress().generation = membership_->assignment().generation;
  telemetry::own_progress().steps = steps_before_ + state_.step;
}

/// Without `may_save`, the script's code after the commit has not run to its end.
void StepLoop::regroup(bool may_save) {
  // A worker without a team may leave at once, whatever the last team had decided.
  decision_ = {};
  telemetry::own_time_accounting().recover(false);
  try {
    membership_->regroup([] {
      if (StopSignals::received() != 0) throw Signalled();
    });
  } catch (const Signalled&) {
    leave(StopSignals::received(), may_save);
  }
}

/// The roll-back comes first, so that all checkpoints of one step hold the same state.
void StepLoop::follow_requests() {
  if (state_.roll_back_to) sync_.saves().roll_back();
  if (!session_->requests.is_due()) return;
  if (session_->checkpoints) sync_.synchronize(true);
  sync_.saves().save_as_requested();
}

bool StepLoop::is_done() const {
  return (options_.epochs >= 0 && state_.epoch() >= options_.epochs) ||
         state_.step >= options_.max_steps.value_or(INT64_MAX) || session_->requests.is_stopped();
}

void StepLoop::follow_decision() {
  const recovery::StepDecision decision = std::exchange(decision_, {});
  if (decision.compare) {
    const TimePoint start = Clock::now();
    sync_.synchronize(true);
    compare_at_ = Clock::now() +
                  std::max(kShortestComparePause, kTimesTheComparison * (Clock::now() - start));
  }
  sync_.saves().follow(decision);
  if (decision.stop_signal != 0) leave(decision.stop_signal, true);
  if (decision.regroup) membership_->close();
}

void StepLoop::end_together() {
  sync_.synchronize(true);
  sync_.saves().save_and_wait();
  telemetry::Progress& progress = telemetry::own_progress();
  progress.is_ending = true;
  while (progress.is_chaos_target)
    ::sched_yield();  // Only until the launcher kills this worker or cancels the kill.
  membership_->gather(SyncPoint::kEnd, "");
  if (membership_->assignment().rank != 0) return;
  if (session_->checkpoints) session_->requests.warn_of_missing_best();
  if (session_->requests.is_stopped()) {
    if (steps_here_ == 0) notify(concat("the script has stopped this loop at step ", state_.step));
  } else if (state_.step < options_.max_steps.value_or(0)) {
    notify(concat("warning: the loop has ended at step ", state_.step,
                  ", before max_steps, since it has done ", counted(options_.epochs, "epoch"),
                  ". Give epochs=-1 to go on"));
  }
}

void StepLoop::leave(int signal, bool may_save) {
  const auto save = [&]() -> std::string {
    membership_->close();
    if (!may_save) return "";
    StepSaves& saves = sync_.saves();
    saves.save_alone();
    return saves.is_saver() && state_.step >= 0 ? concat("step ", state_.step) : "";
  };
  session_->stop(signal, save, [this] { close(); });
}

void StepLoop::begin_step() {
  const protocol::Assignment& place = membership_->assignment();
  const std::int64_t shards = options_.data.shards;
  index_ = state_.step;
  epoch_ = state_.epoch();
  steps_in_epoch_ = plan_.has_streams() ? index_ - state_.streams.at(0).first_step
                                        : plan_.place_of(index_).steps_before;
  evaluations_ = 0;
  dealing_ = deal_shards(place.size, shards, sync_.take_pulling());
  own_ = dealing_[place.rank];
  if (model_.sharding) {
    own_ = {place.rank, place.rank + (shards + place.size - 1) / place.size * place.size};
    if (!sharded_sum_)
      sharded_sum_.emplace(membership_->communicator(), group_, shards, *model_.sharding,
                           model_.parameters);
  }
  if (place.rank >= shards && !std::exchange(has_told_of_standing_by_, true)) {
    notify(concat("rank ", place.rank, " stands by, since there are only ",
                  counted(shards, "shard"), " for ", place.size, " workers"));
  }
  stage_ = Stage::kInStep;
  shard_ = own_.begin;
  is_in_shard_ = false;
  results_.clear();
  outcome_.reset();
  clear_gradients();
  if (sharded_sum_ || replica_sum_) sum().begin_step(dealing_);
  has_begun_shards_ = false;
  seed(-1);
  telemetry::own_time_accounting().begin_step(session_->loop(), index_, true);
  telemetry::own_progress().begin(steps_here_ < kFirstSteps ? WorkerPhase::kFirstSteps
                                                            : WorkerPhase::kStep);
}

void StepLoop::clear_gradients() {
  for (const at::Tensor& parameter : model_.parameters) parameter.mutable_grad().reset();
}

void StepLoop::set_parameters(Tensors parameters) {
  std::set<const void*> known;
  for (const at::Tensor& parameter : model_.parameters) known.insert(identity_of(parameter));
  for (const at::Tensor& parameter : parameters) {
    if (known.contains(identity_of(parameter))) continue;
    if (stage_ == Stage::kInStep && has_begun_shards_ && parameter.grad().defined()) {
      fail_invalid(
          "job.steps: an optimizer gained a parameter after the step's shards had begun, so its "
          "gradient was not summed. Add it before the loop over the shards, or after the commit");
    }
    parameter.mutable_grad().reset();
  }
  model_.parameters = std::move(parameters);
}

void StepLoop::seed(std::int64_t shard) const {
  const std::uint64_t value = plan_.shard_seed(index_, shard);
  seed_torch(value, session_->device());
  model_.seed(value);
}

std::int64_t StepLoop::samples_in_shard() const {
  if (plan_.has_streams()) return results_.back().record.samples;
  return shard_ < options_.data.shards ? plan_.samples_in(index_, shard_) : 0;
}

/// False for a shard that runs only because FSDP needs every worker in its collectives.
bool StepLoop::shard_counts() const {
  const ShardResult& result = results_.back();
  return samples_in_shard() > 0 && (result.weight > 0 || !result.loss.defined());
}

std::optional<std::int64_t> StepLoop::next_shard() {
  if (stage_ != Stage::kInStep) fail_invalid("this step is over, and has no more shards");
  if (!std::exchange(has_begun_shards_, true)) buffers_.begin_step(model_.buffers());
  if (is_in_shard_) end_shard();
  for (; shard_ < own_.end; end_shard()) {
    if (std::ssize(results_) * shard_stride() <= shard_ - own_.begin) results_.emplace_back();
    if (sharded_sum_ || plan_.has_streams() || samples_in_shard() > 0) break;
  }
  // Work for a step that is to be dropped would only delay the next.
  if (shard_ >= own_.end || !membership_->is_connected()) return std::nullopt;
  is_in_shard_ = true;
  telemetry::own_progress().tick();
  telemetry::own_time_accounting().switch_to(telemetry::TimeUse::kData);
  return shard_;
}

void StepLoop::begin_shard() {
  telemetry::own_time_accounting().switch_to(telemetry::TimeUse::kTraining);
  if (replica_sum_) replica_sum_->begin_shard(shard_);
  seed(shard_);
}

std::optional<double> StepLoop::weigh(const at::Tensor& loss, std::optional<double> weight) {
  if (!is_in_shard_) fail_invalid("step.backward belongs inside the loop over the step's shards");
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad())
    fail_invalid("the loss must be a tensor of one element that requires a gradient");
  const auto samples = static_cast<double>(samples_in_shard());
  const double given = samples > 0 ? weight.value_or(samples) : 0;
  if (!(given >= 0) || std::isinf(given))
    fail_invalid("a shard's weight must be a finite number, 0 or more");
  ShardResult& result = results_.back();
  if (result.loss.defined() && result.weight != given)
    fail_invalid("all losses of one shard must have the same weight");
  result.weight = given;
  result.loss = result.loss.defined() ? result.loss + loss.detach() : loss.detach();
  // FSDP's backward pass has collectives, which every worker must enter.
  if (given == 0 && !sharded_sum_) return std::nullopt;
  return given / static_cast<double>(plan_.samples_in(index_));
}

void StepLoop::reduce_scatter(std::int64_t unit, const at::Tensor& output,
                              const at::Tensor& input) {
  if (!is_in_shard_) {
    fail_invalid(
        "job.steps: under FSDP2, a backward pass belongs inside the loop over the step's shards");
  }
  const telemetry::CommunicationScope waiting;
  sharded_sum_.value().reduce_scatter(unit, output, input, shard_counts());
}

void StepLoop::ensure_sum() {
  if (sharded_sum_) return;
  // A shard may freeze a parameter after its backward pass, as a GAN does with each of its halves.
  // One that is in the sum stays there, so that freezing in turns costs nothing.
  const auto is_summed = [this](const at::Tensor& parameter) {
    return parameter.requires_grad() || parameter.grad().defined() ||
           (replica_sum_ && replica_sum_->contains(parameter));
  };
  Tensors trained;
  std::ranges::copy_if(model_.parameters, std::back_inserter(trained), is_summed);
  if (replica_sum_ && replica_sum_->fits(trained)) return;
  if (replica_sum_ && shard_ > own_.begin) {
    fail_invalid(
        "job.steps: a parameter was added, unfrozen or converted between the shards of a step. Do "
        "that before the loop over the shards");
  }
  std::string members;
  for (const at::Tensor& parameter : model_.parameters) members += is_summed(parameter) ? '1' : '0';
  summed_parameters_ = checksum_of(members);
  try {
    membership_->attempt([&] {
      if (replica_sum_) replica_sum_->retire();
      replica_sum_.reset();
      replica_sum_ = ReplicaSum::make(membership_->communicator(), options_.data.shards, trained);
      replica_sum_->begin_step(dealing_);
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kMismatch) throw;
    fail(ErrorKind::kMismatch, kOtherParameters, ". ", error.what());
  }
}

void StepLoop::end_shard() {
  ensure_sum();
  if (sharded_sum_ && !shard_counts()) {
    for (const at::Tensor& parameter : model_.parameters) {
      if (!model_.sharding->piece_of(parameter)) parameter.mutable_grad().reset();
    }
  }
  if (membership_->is_connected()) sum().add_shard(shard_);
  if (std::exchange(is_in_shard_, false))
    buffers_.after_shard(model_.buffers(), model_.parameters, model_.set_buffer,
                         plan_.has_streams() ? samples_in_shard() > 0 : shard_ == 0);
  shard_ += shard_stride();
}

Metrics StepLoop::evaluate(
    std::int64_t samples, std::int64_t batch,
    const std::function<Evaluation::Batch(std::int64_t, std::int64_t)>& run_batch) {
  if (stage_ != Stage::kBetweenSteps) fail_invalid("step.evaluate belongs after step.commit");
  if (samples < 1 || batch < 1)
    fail_invalid("step.evaluate needs a dataset that is not empty, and a batch of at least 1");
  // The script's code after the evaluation gets the same numbers, whichever batches ran here.
  const auto reseed = c10::make_scope_exit([this] { seed(options_.data.shards + evaluations_); });
  const auto run = [&](std::int64_t index) {
    seed_torch(plan_.evaluation_seed(index), session_->device());
    model_.seed(plan_.evaluation_seed(index));
    return run_batch(index * batch, std::min(samples, (index + 1) * batch));
  };
  const Evaluation evaluation{.id = concat(session_->loop(), ' ', state_.step, ' ', ++evaluations_),
                              .batches = (samples + batch - 1) / batch,
                              .needs_equal_shares = state_.is_sharded(),
                              .run_batch = run,
                              .regroup = [this] {
                                regroup(false);
                                membership_->has_idle_workers = true;
                              }};
  return evaluation.run(*membership_, is_synchronized_);
}

void StepLoop::roll_back(const std::variant<std::int64_t, std::string>& target) {
  if (stage_ != Stage::kBetweenSteps) fail_invalid("step.roll_back belongs after step.commit");
  if (!session_->checkpoints) fail_invalid("step.roll_back needs a checkpoint directory");
  const auto* name = std::get_if<std::string>(&target);
  const auto step =
      name != nullptr ? session_->requests.step_of(*name) : std::get<std::int64_t>(target);
  if (!step) {
    fail_invalid("step.roll_back: no checkpoint is kept as '", *name,
                 "'. A name comes from job.save, and 'best' from keep_best");
  }
  if (*step < 0 || *step > index_)
    fail_invalid("step.roll_back: step ", *step, " is not before step ", index_ + 1);
  state_.roll_back_to = step;
}

}  // namespace convoy::train
