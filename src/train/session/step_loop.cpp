#include "train/session/step_loop.h"

#include <unistd.h>

#include <cmath>
#include <set>

#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "base/wire.h"
#include "telemetry/progress.h"
#include "train/comm/group_membership.h"
#include "train/comm/streams.h"
#include "train/compat/tensors.h"
#include "train/optim/update_pipeline.h"
#include "train/reduce/reducer.h"
#include "train/state/random.h"

namespace convoy::train {
namespace {

using telemetry::WorkerPhase;

constexpr std::int64_t kFirstSteps = 3;
/// Replicas are compared at most every 2 s, and rarely enough to take at most 1/200 of the time.
constexpr Duration kShortestComparePause = 2s;
constexpr int kTimesTheComparison = 200;

constexpr const char* kOtherParameters =
    "job.steps: the workers train different parameters. Freeze and unfreeze alike in every shard, "
    "and have at least as many shards as workers if a shard does so";

struct Signalled : std::exception {};

Position run_of(std::int64_t loop, const StepLoop::Options& options) {
  const DataPlan::Settings& data = options.data;
  return {{"loop", loop},
          {"samples", data.samples},
          {"batch", data.batch},
          {"shards", data.shards},
          {"seed", data.seed},
          {"threads", options.threads},
          {"shuffle", data.shuffle ? 1 : 0}};
}

/// The accelerators that hold the tensors.
std::vector<at::Device> accelerators_of(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Device> devices;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu() && std::ranges::count(devices, tensor.device()) == 0)
      devices.push_back(tensor.device());
  }
  return devices;
}

}  // namespace

StepLoop::StepLoop(std::unique_ptr<TrainingSession> session, const Options& options,
                   std::shared_ptr<GroupMembership> membership, StateAdapter adapter, Model model)
    : session_(std::move(session)),
      options_(options),
      plan_(options.data),
      membership_(std::move(membership)),
      model_(std::move(model)),
      state_(*session_, *membership_, std::move(adapter), run_of(session_->loop(), options)),
      steps_before_(session_->loop() * telemetry::kStepsOfALoop),
      busy_before_(telemetry::own_time_accounting().busy()) {
  if (options.threads < 1)
    fail_invalid("job.steps: threads must be at least 1, not ", options.threads);
  if (model_.parameters.empty())
    fail_invalid(
        "job.steps has no model to train. Call job.track with the model and the optimizer first");
  const bool has_accelerator =
      !session_->device().is_cpu() || !accelerators_of(model_.parameters).empty();
  kernels_.emplace(options.threads, options.deterministic && has_accelerator);
  session_->begin();
  membership_->enter_loop();
  Reducer::pause_all();
  membership_->before_closing = [this] {
    sum_.reset();
    is_synchronized_ = false;
  };
  telemetry::own_progress().is_ending = false;
}

void StepLoop::close() {
  if (std::exchange(stage_, Stage::kClosed) == Stage::kClosed) return;
  clear_gradients();
  membership_->before_closing = nullptr;
  sum_.reset();
  state_.close();
  model_ = {};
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
  if (stage_ == Stage::kInStep && !membership_->is_connected()) reduce(nullptr);
  if (stage_ == Stage::kInStep)
    fail_invalid("step ", index_,
                 " was not committed. To make no update, call step.commit() with no optimizer");
  while (true) {
    if (!settle()) continue;
    const bool is_done = options_.epochs >= 0 && plan_.epoch_of(state_.step()) >= options_.epochs;
    if (first_index_ < 0) first_index_ = std::max<std::int64_t>(state_.step(), 0);
    if (!state_.is_passed() && !is_done) break;
    if (state_.is_passed() || end_together()) {
      has_finished_ = true;
      close();
      return false;
    }
  }
  begin_step();
  return true;
}

/// Returns true once this worker is in a team, and has its state.
bool StepLoop::settle() {
  if (membership_->is_connected() && is_synchronized_ && !follow_decision()) membership_->close();
  if (!membership_->is_connected()) {
    // A worker without a team may leave at once, whatever the last team had decided.
    decision_ = {};
    telemetry::own_time_accounting().recover(false);
    try {
      membership_->regroup([] {
        if (StopSignals::received() != 0) throw Signalled();
      });
    } catch (const Signalled&) {
      leave(StopSignals::received());
    }
  }
  if (!is_synchronized_)
    is_synchronized_ = membership_->attempt([this] { state_.synchronize(false); });
  if (!is_synchronized_ || state_.is_passed()) return is_synchronized_;
  telemetry::own_progress().rank = membership_->assignment().rank;
  telemetry::own_progress().generation = membership_->assignment().generation;
  telemetry::own_progress().steps = steps_before_ + state_.step();
  return true;
}

/// Returns whether the team stays as it is.
bool StepLoop::follow_decision() {
  const recovery::StepDecision decision = std::exchange(decision_, {});
  if (decision.compare) {
    const TimePoint start = Clock::now();
    if (!membership_->attempt([this] { state_.synchronize(true); })) return false;
    compare_at_ = Clock::now() +
                  std::max(kShortestComparePause, kTimesTheComparison * (Clock::now() - start));
  }
  if (decision.stop_signal != 0) leave(decision.stop_signal);
  if (decision.save) {
    state_.save(false);
  } else if (steps_here_ == 1) {
    state_.prepare();
  } else if (decision.commit) {
    state_.take_snapshot_if_due();
  }
  return !decision.regroup;
}

bool StepLoop::end_together() {
  if (!membership_->attempt([this] { state_.synchronize(true); })) return false;
  state_.save(true);
  telemetry::Progress& progress = telemetry::own_progress();
  progress.is_ending = true;
  while (progress.is_chaos_target)
    ::sched_yield();  // Only until the launcher kills this worker or cancels the kill.
  return membership_->attempt(
      [this] { gather_at(membership_->communicator(), SyncPoint::kEnd, ""); });
}

void StepLoop::leave(int signal) {
  const auto save = [this] {
    membership_->close();
    state_.save(true);
    return state_.is_saver() && state_.has_state() ? concat("step ", state_.step()) : "";
  };
  session_->stop(signal, save, [this] { close(); });
}

void StepLoop::begin_step() {
  const protocol::Assignment& place = membership_->assignment();
  index_ = state_.step();
  own_ = shards_of(place.rank, place.size, options_.data.shards);
  if (own_.begin == own_.end && !std::exchange(has_told_of_standing_by_, true)) {
    notify(concat("rank ", place.rank, " stands by, since there are only ",
                  counted(options_.data.shards, "shard"), " for ", place.size, " workers"));
  }
  stage_ = Stage::kInStep;
  shard_ = own_.begin;
  is_in_shard_ = false;
  results_.assign(own_.end - own_.begin, {});
  loss_.reset();
  clear_gradients();
  if (sum_) sum_->begin_step();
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

std::optional<std::int64_t> StepLoop::next_shard() {
  if (stage_ != Stage::kInStep) fail_invalid("this step is over, and has no more shards");
  if (!std::exchange(has_begun_shards_, true)) buffers_.begin_step(model_.buffers());
  if (is_in_shard_) end_shard();
  while (shard_ < own_.end && plan_.samples_in(index_, shard_) == 0) end_shard();
  // Work for a step that is to be dropped would only delay the next.
  if (shard_ == own_.end || !membership_->is_connected()) return std::nullopt;
  is_in_shard_ = true;
  telemetry::own_progress().tick();
  telemetry::own_time_accounting().switch_to(telemetry::TimeUse::kData);
  return shard_;
}

void StepLoop::begin_shard() {
  telemetry::own_time_accounting().switch_to(telemetry::TimeUse::kTraining);
  seed(shard_);
}

double StepLoop::weigh(const at::Tensor& loss, std::optional<double> weight) {
  if (!is_in_shard_) fail_invalid("step.backward belongs inside the loop over the step's shards");
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad())
    fail_invalid("the loss must be a tensor of one element that requires a gradient");
  const double given = weight.value_or(static_cast<double>(plan_.samples_in(index_, shard_)));
  if (!(given >= 0) || std::isinf(given))
    fail_invalid("a shard's weight must be a finite number, 0 or more");
  ShardResult& result = results_[shard_ - own_.begin];
  if (result.loss.defined() && result.weight != given)
    fail_invalid("all losses of one shard must have the same weight");
  result.weight = given;
  result.loss = result.loss.defined() ? result.loss + loss.detach() : loss.detach();
  return given / static_cast<double>(plan_.samples_in(index_));
}

void StepLoop::ensure_sum() {
  // A shard may freeze a parameter after its backward pass, as a GAN does with each of its halves.
  // One that is in the sum stays there, so that freezing in turns costs nothing.
  const auto is_summed = [this](const at::Tensor& parameter) {
    return parameter.requires_grad() || parameter.grad().defined() ||
           (sum_ && sum_->contains(parameter));
  };
  Tensors trained;
  std::ranges::copy_if(model_.parameters, std::back_inserter(trained), is_summed);
  if (sum_ && sum_->fits(trained)) return;
  if (sum_ && shard_ > own_.begin) {
    fail_invalid(
        "job.steps: a parameter was added, unfrozen or converted between the shards of a step. Do "
        "that before the loop over the shards");
  }
  std::string members;
  for (const at::Tensor& parameter : model_.parameters) members += is_summed(parameter) ? '1' : '0';
  summed_parameters_ = checksum_of(members);
  try {
    membership_->attempt([&] {
      sum_.emplace(membership_->communicator(), options_.data.shards, std::move(trained));
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kMismatch) throw;
    fail(ErrorKind::kMismatch, kOtherParameters, ". ", error.what());
  }
}

void StepLoop::end_shard() {
  ensure_sum();
  if (membership_->is_connected()) sum_->add_shard(shard_);
  if (std::exchange(is_in_shard_, false)) buffers_.after_shard(model_.buffers(), shard_ == 0);
  ++shard_;
}

bool StepLoop::reduce(UpdatePipeline* scaler) {
  if (stage_ != Stage::kInStep) fail_invalid("step ", index_, " has been committed already");
  if (next_shard())
    fail_invalid("step.commit came before the end of the loop over the step's shards");
  if (own_.begin == own_.end) ensure_sum();
  std::vector<recovery::StepVote> votes;
  if (!membership_->is_connected() || !exchange(scaler, votes)) votes.clear();
  decision_ = decide_step(votes, membership_->assignment().rank, membership_->can_regroup());
  stage_ = Stage::kBetweenSteps;
  if (!decision_.commit) {
    loss_.reset();
    clear_gradients();
    telemetry::own_time_accounting().recover(true);
    telemetry::own_progress().begin(WorkerPhase::kBetweenSteps);
    return false;
  }
  buffers_.apply(model_.buffers());
  seed(options_.data.shards);
  return true;
}

/// Returns false if a worker was lost.
///
/// On the CPU one gather carries both the reports and the results. With an accelerator the sum is
/// queued behind the backward passes first, and the host then waits for the device only once.
bool StepLoop::exchange(UpdatePipeline* scaler, std::vector<recovery::StepVote>& votes) {
  const std::vector<at::Device> devices = accelerators_of(model_.parameters);
  for (ShardResult& result : results_) {
    if (result.loss.defined() && std::ranges::count(devices, result.loss.device()) > 0)
      result.loss = start_copy_to_host(result.loss);
  }
  std::vector<c10::Event> computed;
  computed.reserve(devices.size());
  for (const at::Device device : devices) computed.push_back(record_event(device));

  Communicator& ranks = membership_->communicator();
  std::vector<StepResult> results;
  const auto start_sum = [&] {
    WireWriter out;
    own_report().write(out);
    if (computed.empty()) own_result().write(out);
    std::vector<StepReport> reports;
    for (const std::string& text : gather_at(ranks, SyncPoint::kCommit, out.bytes())) {
      WireReader in(text);
      votes.push_back(reports.emplace_back(StepReport::read(in)).vote);
      if (computed.empty()) results.push_back(StepResult::read(in));
    }
    sum_gradients(reports);
    if (scaler != nullptr) scaler->begin_inspection(model_.parameters);
  };
  const auto finish_sum = [&] {
    WireWriter out;
    own_result().write(out);
    for (const std::string& text : gather_at(ranks, SyncPoint::kCommit, out.bytes())) {
      WireReader in(text);
      results.push_back(StepResult::read(in));
    }
    ranks.finish_enqueued();
    // The scaler's result comes behind the sum, and belongs to the same wait.
    for (const at::Device device : scaler != nullptr ? devices : std::vector<at::Device>())
      wait_for_event(record_event(device), membership_->timeout());
  };
  if (!membership_->attempt(start_sum)) return false;
  if (!computed.empty()) {
    // This wait shows no progress, so the launcher replaces a worker whose own device hangs.
    for (const c10::Event& event : computed) wait_for_event(event, membership_->timeout());
    if (!membership_->attempt(finish_sum)) return false;
  }

  double total_loss = 0;
  for (const StepResult& result : results) {
    for (const double loss : result.weighted_losses) total_loss += loss;
  }
  loss_ = total_loss / total_weight_;
  telemetry::own_time_accounting().add_usual(usual_busy_seconds(results, results_.size()));
  return true;
}

StepReport StepLoop::own_report() {
  const protocol::Assignment& place = membership_->assignment();
  const bool is_comparison_due = place.rank == 0 && place.size > 1 && Clock::now() >= compare_at_;
  StepReport report{
      {StopSignals::received(), state_.is_save_due(), is_comparison_due, membership_->has_update()},
      summed_parameters_,
      sum_->used(),
      place.rank == 0 ? buffers_.changed() : ""};
  for (const ShardResult& result : results_) report.weights.push_back(result.weight);
  return report;
}

StepResult StepLoop::own_result() {
  StepResult own;
  for (const auto& [weight, loss] : results_)
    own.weighted_losses.push_back(weight > 0 ? weight * loss.item<double>() : 0);
  const double busy = telemetry::own_time_accounting().busy();
  own.busy_seconds = std::max(busy - std::exchange(busy_before_, busy), 0.0);
  return own;
}

void StepLoop::sum_gradients(const std::vector<StepReport>& reports) {
  std::string used(sum_->used().size(), '\0');
  total_weight_ = 0;
  for (const StepReport& report : reports) {
    if (report.summed_parameters != summed_parameters_) {
      fail(ErrorKind::kMismatch, kOtherParameters, ". Rank ", &report - reports.data(),
           " trains another number of parameters than rank ", membership_->assignment().rank,
           ", or others");
    }
    std::ranges::transform(used, report.used, used.begin(),
                           [](char a, char b) { return static_cast<char>(a | b); });
    for (const double weight : report.weights) total_weight_ += weight;
  }
  buffers_.share(membership_->communicator(), reports[0].changed_buffers);
  sum_->finish(used);
  // Backward assumed that the weights add up to the number of samples, so correct for their real
  // sum.
  const double factor = static_cast<double>(plan_.samples_in(index_)) / total_weight_;
  for (const at::Tensor& parameter : model_.parameters) {
    if (total_weight_ > 0 && factor != 1 && parameter.grad().defined())
      parameter.mutable_grad().mul_(factor);
  }
}

void StepLoop::finish_commit() {
  state_.advance();
  ++steps_here_;
  if (total_weight_ > 0) telemetry::own_progress().gauges.log(telemetry::kStepLoss, *loss_);
  telemetry::own_time_accounting().finish_step();
  telemetry::own_progress().steps = steps_before_ + state_.step();
  telemetry::own_progress().begin(WorkerPhase::kBetweenSteps);
}

}  // namespace convoy::train
