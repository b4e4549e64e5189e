// The part of StepLoop that commits a step.

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/system.h"
#include "base/warn_once.h"
#include "telemetry/progress.h"
#include "train/comm/streams.h"
#include "train/optim/update_pipeline.h"
#include "train/session/step_loop.h"

namespace convoy::train {
namespace {

constexpr std::size_t kSamplesToName = 16;

double total_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

template <typename Message, typename Value>
std::vector<Value> StepLoop::by_shard(const std::vector<Message>& messages,
                                      std::vector<Value> Message::* field) const {
  std::vector<Value> values(options_.data.shards);
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    auto shard = static_cast<std::size_t>(sharded_sum_ ? std::int64_t(rank) : dealing_[rank].begin);
    for (const Value& value : messages[rank].*field) {
      if (shard < values.size()) values[shard] = value;
      shard += shard_stride();
    }
  }
  return values;
}

bool StepLoop::reduce(UpdatePipeline* scaler, const Tensors& updated) {
  if (stage_ != Stage::kInStep) fail_invalid("step ", index_, " has been committed already");
  if (next_shard())
    fail_invalid("step.commit came before the end of the loop over the step's shards");
  if (own_.begin == own_.end) ensure_sum();
  updated_ = updated.empty() ? model_.parameters : updated;
  const std::vector<recovery::StepVote> votes =
      membership_->is_connected() ? exchange(scaler) : std::vector<recovery::StepVote>();
  decision_ = decide_step(votes, membership_->assignment().rank, membership_->can_regroup());
  stage_ = Stage::kBetweenSteps;
  if (decision_.commit) {
    seed(options_.data.shards);
    return true;
  }
  outcome_.reset();
  clear_gradients();
  telemetry::own_time_accounting().recover(true);
  telemetry::own_progress().begin(telemetry::WorkerPhase::kBetweenSteps);
  return false;
}

/// Returns the ranks' votes, or none if the step is to be dropped.
///
/// On the CPU one gather carries both the reports and the results. With an accelerator the sum is
/// queued behind the backward passes first, and the host then waits for the device only once.
std::vector<recovery::StepVote> StepLoop::exchange(UpdatePipeline* scaler) {
  const std::vector<at::Device> devices = accelerators();
  for (ShardResult& result : results_) {
    if (result.loss.defined() && std::ranges::count(devices, result.loss.device()) > 0)
      result.loss = start_copy_to_host(result.loss);
  }
  std::vector<c10::Event> computed;
  computed.reserve(devices.size());
  for (const at::Device device : devices) computed.push_back(record_event(device));

  Communicator& ranks = membership_->communicator();
  std::vector<StepReport> reports;
  std::vector<StepResult> results;
  const auto gather = [&](const std::optional<StepReport>& report, bool with_result) {
    WireWriter out;
    if (report) report->write(out);
    if (with_result) own_result().write(out);
    for (const std::string& text : gather_at(ranks, SyncPoint::kCommit, out.bytes())) {
      WireReader in(text);
      if (report) reports.push_back(StepReport::read(in));
      if (with_result) results.push_back(StepResult::read(in));
    }
  };
  const StepReport own = own_report();
  at::Tensor norm_on_host;
  const auto start_sum = [&] {
    gather(own, computed.empty());
    sync_.end_transfer();
    check_parameters(reports);
    sum_gradients(reports);
    if (scaler != nullptr) scaler->begin_inspection(model_.parameters);
    norm_ = sum().norm(updated_);
    norm_on_host = start_copy_to_host(norm_);
  };
  const auto finish_sum = [&] {
    gather(std::nullopt, true);
    ranks.finish_enqueued(Channel::kGradients);
    // The norm and the scaler's result come behind the sum, and belong to the same wait.
    for (const at::Device device : devices)
      wait_for_event(record_event(device), membership_->timeout());
  };
  if (!membership_->attempt(start_sum)) return {};
  if (!computed.empty()) {
    // This wait shows no progress, so the launcher replaces a worker whose own device hangs.
    for (const c10::Event& event : computed) wait_for_event(event, membership_->timeout());
    if (!membership_->attempt(finish_sum)) return {};
  }

  shard_losses_ = by_shard(results, &StepResult::weighted_losses);
  outcome_ = {total_of(shard_losses_) / total_weight_, norm_on_host.item<double>()};
  records_ = by_shard(reports, &StepReport::records);
  if (plan_.has_streams() &&
      std::ranges::count(records_, 0, &StreamRecord::samples) == std::ssize(records_))
    fail_invalid("job.steps: no stream has ",
                 options_.data.drop_last ? "a whole shard" : "a sample", " in epoch ", epoch_);
  if (const auto empty = std::ranges::find(records_, 0, &StreamRecord::samples);
      plan_.has_streams() && index_ == 0 && empty != records_.end() &&
      membership_->assignment().rank == 0) {
    warn_once(concat("stream ", empty - records_.begin(),
                     " has no samples, so every batch is short. Use fewer shards, or more files"));
  }
  telemetry::own_time_accounting().add_usual(usual_busy_seconds(results, results_.size()));
  std::vector<recovery::StepVote> votes;
  std::ranges::transform(reports, std::back_inserter(votes), &StepReport::vote);
  return votes;
}

StepReport StepLoop::own_report() {
  const protocol::Assignment& place = membership_->assignment();
  const bool is_comparison_due = place.rank == 0 && place.size > 1 && Clock::now() >= compare_at_;
  StepReport report{{.signal = StopSignals::received(),
                     .is_compare_due = is_comparison_due,
                     .has_new_assignment = membership_->has_update()},
                    sharded_sum_ ? sharded_sum_->layout() : summed_parameters_,
                    sum().flush(),
                    sum().used(),
                    own_.begin == 0 || plan_.has_streams() ? buffers_.changed() : BufferChanges()};
  sync_.saves().add_to(report.vote);
  for (const ShardResult& result : results_) {
    report.weights.push_back(result.weight);
    if (plan_.has_streams()) report.records.push_back(result.record);
  }
  return report;
}

StepResult StepLoop::own_result() {
  StepResult own;
  for (const ShardResult& result : results_)
    own.weighted_losses.push_back(result.weight > 0 ? result.weight * result.loss.item<double>()
                                                    : 0);
  const double busy = telemetry::own_time_accounting().busy();
  own.busy_seconds = std::max(busy - std::exchange(busy_before_, busy), 0.0);
  return own;
}

void StepLoop::check_parameters(const std::vector<StepReport>& reports) const {
  const auto other = std::ranges::find_if(reports, [&](const StepReport& report) {
    return report.summed_parameters != reports[0].summed_parameters;
  });
  if (other == reports.end()) return;
  fail(ErrorKind::kMismatch, sharded_sum_ ? kShardedGradientsDiffer : kOtherParameters, ". Rank ",
       other - reports.begin(), " trains another number of parameters than rank 0, or others");
}

void StepLoop::sum_gradients(const std::vector<StepReport>& reports) {
  std::string used(sum().used().size(), '\0');
  for (const StepReport& report : reports) {
    std::ranges::transform(used, report.used, used.begin(),
                           [](char a, char b) { return static_cast<char>(a | b); });
  }
  total_weight_ = total_of(by_shard(reports, &StepReport::weights));
  sum().finish(used, std::ranges::all_of(reports, &StepReport::is_flushed));
  const std::vector<StreamRecord> records = by_shard(reports, &StepReport::records);
  const auto has_samples = [](const StreamRecord& record) { return record.samples > 0; };
  const auto shard =
      (std::ranges::find_if(records, has_samples) - records.begin()) % std::ssize(records);
  const auto first =
      sharded_sum_ ? shard % std::ssize(reports)
                   : std::ranges::upper_bound(dealing_, shard, {}, &Span::end) - dealing_.begin();
  buffers_.share(membership_->communicator(), static_cast<int>(first),
                 reports[first].changed_buffers);
  // Backward assumed that the weights add up to the number of samples, so correct for their real
  // sum.
  const double factor = static_cast<double>(plan_.samples_in(index_)) / total_weight_;
  if (total_weight_ == 0 || factor == 1) return;
  for (const at::Tensor& gradient : sum().own_gradients(model_.parameters)) gradient.mul_(factor);
}

bool StepLoop::prepare_update(UpdatePipeline* scaler, std::optional<double> clip_norm,
                              const std::function<bool()>& skip_if) {
  const bool has_overflown = scaler != nullptr && !scaler->finish_inspection();
  // Under a loss scale, gradients overflow now and then by design.
  const bool is_bad =
      options_.skip_non_finite && (!std::isfinite(total_of(shard_losses_)) ||
                                   (!has_overflown && !std::isfinite(outcome_.value().grad_norm)));
  state_.bad_in_a_row = is_bad ? state_.bad_in_a_row + 1 : 0;
  if (is_bad) report_bad_step();
  const bool is_skipped = is_bad || (!has_overflown && skip_if && skip_if());
  if (!is_skipped) buffers_.apply(model_.buffers(), model_.set_buffer);
  if (is_skipped || has_overflown) {
    ++state_.skipped;
    outcome_.value().is_skipped = true;
    return false;
  }
  if (clip_norm) limit_norm(sum().own_gradients(updated_), norm_, *clip_norm);
  return true;
}

void StepLoop::report_bad_step() const {
  const bool is_in_loss = !std::isfinite(total_of(shard_losses_));
  std::vector<std::string> samples;
  for (std::int64_t shard = 0; shard < options_.data.shards && samples.size() <= kSamplesToName;
       ++shard) {
    if (is_in_loss && std::isfinite(shard_losses_[shard])) continue;
    if (!plan_.has_streams()) {
      for (const std::int64_t index : plan_.indices(index_, shard))
        samples.push_back(concat(index));
    } else if (const std::int64_t count = records_[shard].samples; count > 0) {
      const std::int64_t first = state_.streams.at(shard).taken;
      samples.push_back(concat(first, " to ", first + count - 1, " of stream ", shard));
    }
  }
  const bool is_cut = samples.size() > kSamplesToName;
  samples.resize(std::min(samples.size(), kSamplesToName));
  const std::string finding =
      concat(is_in_loss ? "the loss of step " : "the gradient of step ", index_,
             " is not finite, with the samples ", join(samples, ", "), is_cut ? " and more" : "");
  if (state_.bad_in_a_row > options_.max_skipped_in_a_row) {
    fail_invalid("job.steps: ", finding, ". That makes ", counted(state_.bad_in_a_row, "such step"),
                 " in a row, and max_skipped_in_a_row is ", options_.max_skipped_in_a_row);
  }
  if (membership_->assignment().rank == 0)
    notify(concat("warning: ", finding, ". The step makes no update"));
}

void StepLoop::finish_commit() {
  state_.advance(std::move(records_));
  session_->requests.note_step(state_.step);
  ++steps_here_;
  updated_.clear();
  telemetry::Progress& progress = telemetry::own_progress();
  if (total_weight_ > 0) progress.gauges.log(telemetry::kStepLoss, outcome_.value().loss);
  if (outcome_.value().is_skipped)
    progress.gauges.log("skipped_steps", static_cast<double>(state_.skipped));
  telemetry::own_time_accounting().finish_step();
  progress.steps = steps_before_ + state_.step;
  progress.begin(telemetry::WorkerPhase::kBetweenSteps);
}

}  // namespace convoy::train
