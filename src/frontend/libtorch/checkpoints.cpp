// Checkpointer, `job.epochs` and `job.batches` for C++.

#include <convoy/checkpointer.h>

#include "base/error.h"
#include "frontend/libtorch/job_state.h"
#include "frontend/libtorch/state_adapter.h"

namespace convoy {
namespace {

using train::adapter_of;
using train::Extras;
using train::or_exit;

std::optional<std::int64_t> next_epoch_of(train::EpochLoop& loop) {
  return or_exit([&] { return loop.next_epoch(); });
}

}  // namespace

Checkpointer::Checkpointer(const std::string& directory, const CheckpointOptions& options)
    : core_(std::make_shared<train::Checkpoints>(directory, options, init().process_group())) {}

void Checkpointer::save(std::int64_t step, const State& state) {
  core_->save(step, adapter_of(state, Extras::kIgnored));
}
void Checkpointer::prepare(const State& state) {
  core_->prepare(adapter_of(state, Extras::kIgnored));
}
void Checkpointer::wait() { core_->wait(); }

std::optional<std::int64_t> Checkpointer::load(const State& state,
                                               std::optional<std::int64_t> step) {
  const checkpoint::Loaded loaded = core_->load(adapter_of(state, Extras::kIgnored), step);
  return loaded.id ? std::optional(loaded.id->step) : std::nullopt;
}

void Checkpointer::close() {
  core_->wait();
  core_->close();
}

void Job::track(const State& state) const {
  if (active_range())
    fail_invalid("job.track must come before the loop, which has already loaded the state");
  for (const auto& [name, value] : state) shared_->tracked.insert_or_assign(name, value);
}

Epochs Job::epochs(std::int64_t count, const SaveOptions& options) const {
  Shared& job = *shared_;
  if (active_range()) fail_invalid("another loop of this job is still running");
  if (options.save_every) fail_invalid("save_every counts batches. Give it to job.batches");
  job.checkpoints = train::checkpoints_for(job.policy, job.group, job.checkpoints);
  auto loop = std::make_shared<train::EpochLoop>(
      train::EpochLoop::Options{job.loops_begun++, count, train::save_seconds_in(options),
                                job.device},
      job.policy, job.checkpoints, adapter_of(job.tracked, Extras::kRefused));
  job.epochs = loop;
  return Epochs(std::move(loop));
}

detail::Pass Job::pass(const SaveOptions& options) const {
  const auto running = shared_->epochs.lock();
  const bool is_alone = !running || running->is_closed();
  return {is_alone ? epochs(1).loop_ : running, is_alone, options};
}

std::optional<ActiveRange> Job::active_range() const {
  if (const auto steps = shared_->steps.lock(); steps && !steps->is_closed()) {
    const train::DataPlan& plan = steps->plan();
    return ActiveRange{steps->epochs(), plan.epoch_of(steps->first_index()),
                       plan.epoch_of(steps->index()), steps->index() % plan.steps_per_epoch()};
  }
  const std::shared_ptr<train::EpochLoop> loop = shared_->epochs.lock();
  if (!loop || loop->is_closed()) return std::nullopt;
  return ActiveRange{loop->epochs(), loop->first_epoch(), loop->epoch(), loop->batches()};
}

Epochs::Iterator& Epochs::Iterator::operator++() {
  epoch_ = next_epoch_of(*loop_);
  return *this;
}

std::optional<std::int64_t> detail::Pass::begin(std::int64_t batch_size) {
  if (owns_loop_ && !next_epoch_of(*loop_)) return std::nullopt;
  return loop_->begin_pass(train::save_seconds_in(options_), options_.save_every, batch_size);
}

void detail::Pass::skipped() {
  loop_->skipped();
  train::EpochLoop::set_fetching(true);
}

void detail::Pass::fetched() { train::EpochLoop::set_fetching(false); }

void detail::Pass::finish_batch() {
  or_exit([this] { loop_->finish_batch(); });
  train::EpochLoop::set_fetching(true);
}

void detail::Pass::finish() {
  if (owns_loop_) next_epoch_of(*loop_);
}

}  // namespace convoy
