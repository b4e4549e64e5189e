#include "train/optim/update_pipeline.h"

#include "base/error.h"
#include "base/system.h"
#include "base/warn_once.h"
#include "train/comm/group_membership.h"
#include "train/compat/gradient_type.h"
#include "train/embedding/embedding_session.h"
#include "train/optim/settings/fields.h"
#include "train/optim/tensors.h"
#include "train/reduce/reducer.h"

namespace convoy::train {
namespace {

/// Returns the group of the parameters' DataParallels if they all have the same, and else `usual`.
GroupPtr group_for(const std::vector<UpdatePipeline::Parameter>& parameters,
                   const GroupPtr& usual) {
  if (parameters.empty()) fail_invalid("DistributedOptimizer needs an optimizer with parameters");
  const Reducer* first = Reducer::hooked_on(parameters[0].named.tensor);
  const bool is_common = first != nullptr && std::ranges::all_of(parameters, [&](const auto& p) {
                           const Reducer* owner = Reducer::hooked_on(p.named.tensor);
                           return owner != nullptr && owner->group() == first->group();
                         });
  return is_common ? first->group() : usual;
}

at::ScalarType half_type(const std::string& name) {
  return name == "float16" ? at::kHalf : at::kBFloat16;
}

Traffic traffic_under(const Strategy& strategy) {
  Traffic traffic{gradients_under(strategy) != Gradients::kReducedInBackward};
  if (strategy.fp16_allreduce) traffic.wire_type = half_type(strategy.fp16_allreduce_configs.dtype);
  // If ranks use different parameters, their buckets fill at different points among
  // sync_batch_norm's collectives.
  traffic.avoids_overlap = strategy.sync_batch_norm;
  return traffic;
}

}  // namespace

UpdatePipeline::UpdatePipeline(const Strategy& strategy, InnerOptimizer inner,
                               const std::vector<Parameter>& parameters, TrainingSetup setup,
                               const GroupPtr& group)
    : group_(group_for(parameters, group)),
      context_{strategy, std::move(inner), Exchange(group_, parameters[0].named.tensor.device())},
      setup_(std::move(setup)),
      gradients_(gradients_under(strategy)),
      reduction_(group_, traffic_under(strategy)),
      pushes_before_(EmbeddingSession::direct_pushes_so_far()) {
  setup_.ranks = context_.exchange.size();
  check_same_on_all_ranks();
  for (const std::string& name : switches_on(strategy)) {
    if (known_stages().contains(name))
      stages_.emplace_back(name, known_stages().at(name)(context_));
  }
  set_parameters(parameters);
  if (context_.exchange.rank() != 0) return;
  for (const std::string& name : idle_settings(strategy))
    notify(concat("warning: ", name, "_configs is set, but ", name, " is off"));
}

void UpdatePipeline::check_same_on_all_ranks() {
  if (context_.exchange.size() == 1) return;
  std::string own;
  for (const auto& [name, value] : strategy_values(strategy()))
    own += concat(name, " = ", value, '\n');
  std::optional<std::string> difference;
  try_on_groups([&] { difference = first_difference(context_.exchange.gather_text(own)); });
  if (difference) fail(ErrorKind::kMismatch, "the ranks' strategies differ: ", *difference);
}

void UpdatePipeline::set_parameters(const std::vector<Parameter>& parameters) {
  TrainingSetup around = setup_;
  around.groups = context_.inner.groups();
  around.parameters.clear();
  std::vector<NamedTensor> reduced_here;
  for (const auto& [named, group, is_reduced_by_torch] : parameters) {
    around.parameters.push_back(named.name);
    if (named.tensor.requires_grad() && at::isReducedFloatingType(named.tensor.scalar_type()))
      around.half_parameter = named.name;
    if (named.tensor.requires_grad() && gradient_type(named.tensor) == at::kHalf)
      around.float16_gradient = named.name;
    if (!is_reduced_by_torch) reduced_here.push_back(named);
  }
  check_strategy(strategy(), around);
  const auto is_kept = [](const at::Tensor& a, const Parameter& b) {
    return a.is_same(b.named.tensor);
  };
  if (has_stages() && std::ranges::mismatch(context_.parameters, parameters, is_kept).in1 !=
                          context_.parameters.end()) {
    fail_invalid("a parameter was taken from the optimizer or moved in it, but ", stages_[0].first,
                 " can follow only new groups");
  }
  reduction_.follow(reduced_here);

  setup_.parameters = around.parameters;
  reduced_here_ = std::move(reduced_here);
  context_.names = around.parameters;
  context_.parameters.clear();
  context_.group_of.clear();
  for (const Parameter& parameter : parameters) {
    context_.parameters.push_back(parameter.named.tensor);
    context_.group_of.push_back(parameter.group);
  }
  const at::NoGradGuard no_grad;
  for (const auto& [name, stage] : stages_) stage->follow_parameters();
}

void UpdatePipeline::note_left_out(const std::string& parameter) const {
  if (!scales_loss() || context_.exchange.rank() != 0) return;
  notify(concat("warning: amp scales the loss, but the optimizer lacks '", parameter,
                "', whose gradient therefore stays scaled. Do not step it by the same loss"));
}

void UpdatePipeline::note_grad_scaler() const {
  if (scales_loss())
    return warn_once(
        "a GradScaler is stepping an optimizer whose amp scales the loss. Use only one");
  if (EmbeddingSession::direct_pushes_so_far() > pushes_before_ || tables_.has_gradients()) {
    warn_once(
        "a GradScaler has scaled a loss that trains a parameter-server table, and the servers do "
        "not undo that scale. Use the strategy's amp instead");
  }
  if (context_.exchange.size() == 1 || group_status() != GroupStatus::kUsable) return;
  if (gradients_ != Gradients::kReducedInBackward) {
    warn_once(
        "a GradScaler sees only this rank's gradients under this strategy, so after an overflow "
        "the ranks would skip different batches. Use the strategy's amp instead");
  } else if (batch_ == Batch::kOpen && reduction_.reduces_after_backward()) {
    warn_once(
        "a GradScaler sees gradients that are not averaged yet, so after an overflow the ranks "
        "would skip different batches. Call the optimizer's reduce_gradients() first");
  }
}

at::Tensor UpdatePipeline::before_backward(const at::Tensor& loss) {
  if (group_status() == GroupStatus::kInSteps) {
    warn_once(
        "inside job.steps, DistributedOptimizer's backward and minimize average no gradients. Use "
        "step.backward and step.commit");
  }
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad())
    fail_invalid("the loss must be a tensor of one element that requires a gradient");
  if (!reduction_.has_usual_traffic()) reduction_.follow(reduced_here_);
  if (batch_ == Batch::kDue && scales_loss() && !prepared_.empty() && marks() == prepared_) {
    fail_invalid(
        "amp: backward came after the gradients were reduced and unscaled. Call step or "
        "zero_grad first");
  }
  batch_ = Batch::kOpen;
  has_seen_loss_ = true;
  for (const auto& [name, stage] : stages_) stage->note_loss(loss);
  at::Tensor result = scaled(loss);
  tables_.hold_backward_of(result, loss_factor());
  return result;
}

void UpdatePipeline::after_backward() {
  if (scales_loss()) scaled_ = marks();
}

void UpdatePipeline::reduce() {
  refuse_outdated_groups("DistributedOptimizer");
  reduction_.follow(reduced_here_);
  if (gradients_ != Gradients::kLocal) reduction_.reduce();
}

bool UpdatePipeline::prepare(bool may_guess) {
  if (batch_ == Batch::kDue && overflow_.defined() && !may_guess &&
      std::exchange(overflow_, {}).item<float>() != 0)
    batch_ = Batch::kWithoutUpdate;
  if (batch_ != Batch::kOpen && marks() != prepared_) {
    // A script that does not call this object's `backward` may be in its next batch by now.
    if (batch_ == Batch::kDue) reduce();
    if (batch_ == Batch::kWithoutUpdate && !has_seen_loss_) batch_ = Batch::kOpen;
    prepared_ = marks();
  }
  if (batch_ != Batch::kOpen) return batch_ == Batch::kDue;

  const at::NoGradGuard no_grad;
  for (const auto& [name, stage] : stages_) {
    if (has_seen_loss_ || !stage->needs_loss() || marks().empty()) continue;
    fail_invalid(name,
                 " must see the loss: call the optimizer's minimize(loss) or backward(loss), "
                 "not loss.backward(). One loss can serve only one such optimizer");
  }
  if (const auto scaled = std::exchange(scaled_, std::nullopt); scaled && *scaled != marks()) {
    warn_once(
        "amp: the gradients were changed while they were still scaled. Call the optimizer's "
        "reduce_gradients() before torch's clipping, or use its clip_gradients()");
  }
  batch_ = Batch::kWithoutUpdate;
  tables_.merge_batch();
  if (std::ranges::all_of(stages_, [](const auto& entry) { return entry.second->collect(); }))
    reduce_and_inspect(may_guess);
  prepared_ = marks();
  return batch_ == Batch::kDue;
}

void UpdatePipeline::reduce_and_inspect(bool may_guess) {
  batch_ = Batch::kOpen;  // If the reduction fails, so does the next attempt.
  reduce();
  tables_.end_merge();
  TensorList inspected = context_.parameters;
  if (FollowedTables::are_possible() && strategy().amp && strategy().amp_configs.use_loss_scaling) {
    inspected.push_back(tables_.overflow_witness());
    may_guess = false;
  }
  begin_inspection(inspected);
  // Any other stage changes its own state in the update, and so must know whether there is one.
  may_guess &= context_.inner.step_unless && stages_.size() == 1 && !device().is_cpu();
  overflow_ = may_guess ? stages_[0].second->finish_inspection_on_device() : at::Tensor();
  batch_ = overflow_.defined() || finish_inspection() ? Batch::kDue : Batch::kWithoutUpdate;
  is_reduced_ = true;
  const std::int64_t pushes = EmbeddingSession::direct_pushes_so_far();
  pushes_in_update_ = pushes - std::exchange(pushes_before_, pushes);
  if (pushes_in_update_ < 2) return;
  warn_once(
      "parameter-server tables do not accumulate gradients here: each backward pass updates them, "
      "while this optimizer makes one update for several. Give it the model with the tables");
}

/// Local SGD lets the buffers differ for as long as the weights do.
void UpdatePipeline::broadcast_buffers() {
  if (std::ranges::none_of(stages_,
                           [](const auto& entry) { return entry.second->are_ranks_apart(); }))
    reduction_.broadcast_buffers();
}

void UpdatePipeline::begin_inspection(const TensorList& parameters) {
  const at::NoGradGuard no_grad;
  for (const auto& [name, stage] : stages_) stage->begin_inspection(parameters);
}

bool UpdatePipeline::finish_inspection() {
  return std::ranges::all_of(stages_,
                             [](auto& entry) { return entry.second->finish_inspection(); });
}

void UpdatePipeline::accept_gradients() {
  batch_ = Batch::kDue;
  overflow_.reset();
  has_seen_loss_ = true;
}

at::Tensor UpdatePipeline::clip(double max_norm) {
  if (!(max_norm > 0)) fail_invalid("clip_norm must be above 0");
  next_clip_norm_ = max_norm;
  if (!prepare(true)) return at::full({}, NAN);
  if (pushes_in_update_ > 0) {
    warn_once(
        "clipping leaves out the parameter-server tables, since backward has already pushed their "
        "gradients. Give the optimizer the model with the tables");
  }
  for (const auto& [name, stage] : stages_) max_norm *= stage->share_of_norm();
  at::Tensor norm = gradient_norm(context_.parameters);
  if (const double squares = tables_.squared_norm(); squares != 0) {
    norm = (norm.square() + squares).sqrt();
    tables_.scale(clipping_factor(norm, max_norm).item<double>());
  }
  limit_norm(gradients_of(context_.parameters), norm, max_norm);
  prepared_ = marks();
  return overflow_.defined() ? norm.masked_fill(overflow_ != 0, NAN) : norm;
}

void UpdatePipeline::note_foreign_clipping() const {
  if (pushes_in_update_ > 0 || tables_.has_gradients())
    warn_once("under FSDP, clipping leaves out the parameter-server tables");
}

void UpdatePipeline::update_tables() {
  if (prepare()) tables_.push(true);
  forget_batch();
}

bool UpdatePipeline::update() {
  const bool is_due = prepare(true);
  const at::Tensor overflow = overflow_;
  const bool is_reduced = std::exchange(is_reduced_, false);
  clip_norm_ = next_clip_norm_;
  if (is_due) tables_.push(true);
  forget_batch();
  const std::function<void(std::size_t)> from = [&](std::size_t place) {
    if (place == stages_.size())
      return overflow.defined() ? context_.inner.step_unless(overflow) : context_.inner.step();
    const at::NoGradGuard no_grad;
    stages_[place].second->update([&] { from(place + 1); });
  };
  if (is_due) from(0);
  if (is_reduced) broadcast_buffers();
  return is_due;
}

void UpdatePipeline::forget_batch() {
  batch_ = Batch::kOpen;
  overflow_.reset();
  has_seen_loss_ = false;
  next_clip_norm_ = 0;
  scaled_.reset();
  tables_.drop_batch();
}

void UpdatePipeline::flush(const std::function<void()>& step) {
  const at::NoGradGuard no_grad;
  if (std::ranges::any_of(stages_, [](const auto& entry) { return entry.second->flush(); })) {
    has_seen_loss_ = true;
    reduce_and_inspect();
    prepared_ = marks();
    if (clip_norm_ > 0) clip(clip_norm_);
    step();
  }
  for (const auto& [name, stage] : stages_) stage->finish();
  broadcast_buffers();
  reduction_.release();
}

UpdatePipeline::State UpdatePipeline::state() {
  const at::NoGradGuard no_grad;
  State all;
  for (const auto& [name, stage] : stages_) {
    StageState state = stage->state();
    if (state.numbers.contains(kUnapplied)) state.numbers["clip_norm"] = clip_norm_;
    if (!state.numbers.empty()) all[name] = std::move(state);
  }
  tables_.add_state(all);
  return all;
}

void UpdatePipeline::check_loadable(const State& state) const {
  const std::vector<std::string> on = switches_on(strategy());
  for (const auto& [name, stage] : state) {
    if (!stage.numbers.contains(kUnapplied) || std::ranges::count(on, name) > 0) continue;
    fail(ErrorKind::kMismatch, "the optimizer was saved with ", name,
         ", whose state holds training that is not in the weights yet. Turn ", name,
         " on, or load the model alone");
  }
}

void UpdatePipeline::load(const State& state) {
  const at::NoGradGuard no_grad;
  setup_.groups = context_.inner.groups();  // The load has also replaced the groups' settings.
  check_strategy(strategy(), setup_);
  const StageState none;
  for (const auto& [name, stage] : stages_) {
    const StageState& own = state.contains(name) ? state.at(name) : none;
    stage->load(own);
    if (own.numbers.contains("clip_norm")) clip_norm_ = own.numbers.at("clip_norm");
  }
  tables_.load(state);
  const double factor =
      loss_scale() / number_in(state.contains("amp") ? state.at("amp") : none, "loss_scale", 1);
  if (factor != 1) {
    for (const auto& [name, stage] : stages_) stage->rescale(factor);
  }
  forget_batch();
}

std::optional<Rows> UpdatePipeline::own_rows(std::size_t parameter) const {
  for (const auto& [name, stage] : stages_) {
    if (const std::optional<Rows> rows = stage->own_rows(parameter)) return rows;
  }
  return std::nullopt;
}

at::Tensor UpdatePipeline::loss_factor() const {
  for (const auto& [name, stage] : stages_) {
    if (at::Tensor factor = stage->loss_factor(); factor.defined()) return factor;
  }
  return {};
}

double UpdatePipeline::loss_scale() const {
  const at::Tensor factor = loss_factor();
  return factor.defined() ? factor.item<double>() : 1;
}

at::Tensor UpdatePipeline::scaled(const at::Tensor& loss) const {
  const at::Tensor factor = loss_factor();
  if (!factor.defined()) return loss;
  return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) *
         (factor.is_cpu() ? factor : factor.to(loss.device()));
}

at::ScalarType UpdatePipeline::autocast_type() const {
  const std::string& name = strategy().amp_configs.dtype;
  return half_type(name == "auto" && !device().is_cpu() ? "float16" : name);
}

std::vector<std::string> UpdatePipeline::checkpoints() const {
  return chosen_checkpoints(strategy(), setup_);
}

bool is_partly_own(const UpdatePipeline::State& state) {
  return std::ranges::any_of(state, [](const auto& stage) {
    return !stage.second.own.empty() || stage.second.numbers.contains(kUnapplied);
  });
}

std::optional<std::size_t> scaler_for_steps(const std::vector<UpdatePipeline*>& pipelines) {
  const auto amp_of = [&](std::size_t place) {
    return strategy_values({.amp_configs = pipelines[place]->strategy().amp_configs});
  };
  std::optional<std::size_t> scaler;
  for (std::size_t place = 0; place < pipelines.size(); ++place) {
    check_fits_steps(pipelines[place]->strategy());
    if (!pipelines[place]->strategy().amp) continue;
    if (!scaler) scaler = place;
    if (amp_of(place) != amp_of(*scaler))
      fail_invalid("job.steps has one loss scale, so its optimizers need the same amp_configs");
  }
  return scaler;
}

}  // namespace convoy::train
