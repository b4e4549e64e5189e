#include "train/optim/followed_tables.h"

#include <ATen/ATen.h>

#include "ps/client_state.h"
#include "ps/kernels.h"
#include "train/embedding/embedding_session.h"
#include "train/optim/tensors.h"

namespace convoy::train {
namespace {

// In the state: this class's own entry, and the names of its sums among gradient_merge's.
constexpr const char* kTablesEntry = "tables";
constexpr std::string_view kSumPrefix = "table_sum.";
constexpr std::string_view kKeysPrefix = "table_keys.";

void scale_all(std::vector<TableGradient>& gradients, double factor) {
  for (TableGradient& gradient : gradients) gradient.values = gradient.values * factor;
}

}  // namespace

FollowedTables::FollowedTables(UpdateContext& context)
    : context_(context), first_rate_(present_rate()) {
  held_->has_parameter_gradients = [&context] {
    return std::ranges::any_of(
        context.parameters, [](const at::Tensor& parameter) { return parameter.grad().defined(); });
  };
}

bool FollowedTables::are_possible() { return EmbeddingSession::find() != nullptr; }

void FollowedTables::follow(const std::set<std::string>& tables) {
  if (tables.empty()) return;
  held_->tables = tables;
  has_followed_ = true;
  EmbeddingSession::get().add_holder(held_);
}

void FollowedTables::hold_backward_of(const at::Tensor& loss, const at::Tensor& scale) {
  if (!are_possible()) return;
  has_followed_ = true;
  collect();
  EmbeddingSession::get().hold_backward_of(loss, held_, scale);
}

void FollowedTables::collect() {
  if (has_followed_) EmbeddingSession::get().collect_for(*held_);
}

void FollowedTables::merge_batch() {
  collect();
  if (!context_.strategy.gradient_merge) return;
  ++merged_batches_;
  std::ranges::move(held_->take(), std::back_inserter(sums_));
  sums_ = coalesce(sums_);
}

void FollowedTables::end_merge() {
  const std::int64_t batches = std::exchange(merged_batches_, 0);
  if (sums_.empty()) return;
  if (context_.strategy.gradient_merge_configs.avg && batches > 1)
    scale_all(sums_, 1 / static_cast<double>(batches));
  held_->add(std::exchange(sums_, {}));
}

at::Tensor FollowedTables::overflow_witness() {
  bool has_overflown = std::ranges::any_of(held_->gradients, [](const TableGradient& gradient) {
    return !ps::are_finite(span_of<float>(gradient.values));
  });
  if (context_.exchange.size() > 1)
    has_overflown = context_.exchange.maximum({has_overflown ? 1 : 0})[0] != 0;
  at::Tensor witness = at::zeros({1}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  witness.mutable_grad() = at::full_like(witness, has_overflown ? INFINITY : 0);
  return witness;
}

double FollowedTables::squared_norm() {
  if (!are_possible()) return 0;
  held_->gradients = coalesce(held_->gradients);
  double squares = 0;
  for (const TableGradient& gradient : held_->gradients)
    squares += ps::sum_of_squares(span_of<float>(gradient.values));
  if (context_.exchange.size() == 1) return squares;

  // Where each trainer's push is an update of its own, all clip by the mean of their squared norms.
  std::vector<double> all;
  for (const std::string& text : context_.exchange.gather_text(
           has_gradients() ? concat(std::bit_cast<std::int64_t>(squares)) : "")) {
    if (!text.empty()) all.push_back(std::bit_cast<double>(parse_integer(text).value()));
  }
  if (all.empty()) return 0;
  EmbeddingSession& session = EmbeddingSession::get();
  if (session.client().state().kind != ps::Mode::kSync)
    return std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size());
  squares = session.push({ps::Change::kMeasure}, held_->gradients);
  measured_ = {held_->passes};
  return squares;
}

void FollowedTables::scale(double factor) {
  if (factor != 1) scale_all(held_->gradients, factor);
  if (measured_) measured_->scale *= factor;
}

double FollowedTables::present_rate() const {
  const std::vector<GroupSettings> groups = context_.inner.groups();
  return groups.empty() ? 0 : setting(groups[0], "lr");
}

double FollowedTables::rate_factor() const {
  const GroupSettings group = context_.inner.groups().at(0);
  // OneCycleLR starts far below the rate that the script has chosen, which it calls max_lr.
  const double base = group.contains("max_lr")       ? group.at("max_lr")
                      : group.contains("initial_lr") ? group.at("initial_lr")
                                                     : first_rate_;
  return base > 0 ? setting(group, "lr") / base : 1;
}

void FollowedTables::push(bool is_together) {
  if (!has_followed_) return;
  collect();
  const bool is_awaited = is_together && context_.exchange.size() > 1 &&
                          EmbeddingSession::get().client().state().kind == ps::Mode::kSync;
  const std::optional<Measured> measured = std::exchange(measured_, std::nullopt);
  const bool is_on_servers = measured && measured->passes == held_->passes;
  const std::vector<TableGradient> gradients = held_->take();
  if (is_on_servers) {
    EmbeddingSession::get().push(
        {.change = ps::Change::kMeasured, .rate_factor = rate_factor(), .scale = measured->scale},
        {});
  } else if (!gradients.empty() || is_awaited) {
    EmbeddingSession::get().push({.rate_factor = rate_factor()}, gradients);
  }
}

void FollowedTables::drop_batch() {
  measured_.reset();
  collect();
  held_->take();
}

void FollowedTables::add_state(std::map<std::string, StageState>& state) const {
  if (!are_possible()) return;
  state[kTablesEntry].numbers["first_rate"] = first_rate_;
  for (const TableGradient& sum : sums_) {
    std::map<std::string, at::Tensor>& own = state.at("gradient_merge").own;
    own[concat(kSumPrefix, sum.table)] = sum.values;
    if (sum.keys.defined()) own[concat(kKeysPrefix, sum.table)] = sum.keys;
  }
}

void FollowedTables::load(const std::map<std::string, StageState>& state) {
  const auto entry_of = [&](const char* name) {
    return state.contains(name) ? state.at(name) : StageState();
  };
  // The load has replaced the optimizer's rate, which the script's own may differ from.
  if (!are_possible() || !EmbeddingSession::get().is_beginning_run())
    first_rate_ = number_in(entry_of(kTablesEntry), "first_rate", present_rate());
  const StageState merged = entry_of("gradient_merge");
  merged_batches_ = static_cast<std::int64_t>(number_in(merged, kUnapplied));
  sums_.clear();
  for (const auto& [name, values] : merged.own) {
    if (!name.starts_with(kSumPrefix)) continue;
    const std::string table = name.substr(kSumPrefix.size());
    const auto keys = merged.own.find(concat(kKeysPrefix, table));
    sums_.push_back({table,
                     keys != merged.own.end() ? keys_on_host(keys->second).clone() : at::Tensor(),
                     floats_on_host(values).clone()});
  }
}

}  // namespace convoy::train
