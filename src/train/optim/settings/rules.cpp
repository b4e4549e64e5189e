#include "train/optim/settings/rules.h"

#include <algorithm>

#include "base/error.h"
#include "train/optim/settings/fields.h"
#include "train/optim/settings/paddle_names.h"

namespace convoy::train {
namespace {

using Names = std::vector<std::string>;

struct Rule {
  std::string name;
  bool Strategy::* is_on;
  Gradients gradients = Gradients::kReducedInBackward;
  /// Other switches that it cannot have beside it, each with the reason.
  std::vector<std::pair<std::string, std::string>> conflicts;
  Names optimizers;  ///< Empty means any optimizer whose step needs no closure.
  Names above_zero;  ///< The optimizer's settings that must be above 0.
  Names zero;
  Names wrappers;  ///< The torch wrappers (DDP, FSDP) that the switch works under.
  bool is_in_model = false;
  std::string not_in_steps;  ///< Why `job.steps` refuses it, and what to do instead.
};

const std::string kDdp = "DistributedDataParallel";
const std::string kNoDenseGradients = "no dense gradients travel";
const std::string kOwnUpdates = "each rank makes its own updates";
const std::string kOwnState = "each rank has its own momentum";
const std::string kWholeNorms = "a layer's rate needs its whole gradient";
const std::string kDrift =
    "the ranks' weights drift apart, so the result depends on their number. Use a larger batch to "
    "communicate less often";
const Names kElementwise{"SGD",    "Adam",  "AdamW", "Adagrad", "RMSprop", "Adadelta",
                         "Adamax", "NAdam", "RAdam", "Rprop",   "ASGD"};

const std::vector<Rule> kRules{
    {.name = "recompute",
     .is_on = &Strategy::recompute,
     .wrappers = {kDdp, "FSDP"},
     .is_in_model = true},
    {.name = "sync_batch_norm",
     .is_on = &Strategy::sync_batch_norm,
     .wrappers = {kDdp, "FSDP"},
     .is_in_model = true,
     .not_in_steps = "a worker runs its shards one after another, so they cannot share statistics. "
                     "Use fewer, larger shards, or group norm"},
    {.name = "gradient_merge",
     .is_on = &Strategy::gradient_merge,
     .gradients = Gradients::kReducedAtTheStep,
     .not_in_steps = "a lost worker would take its merged gradients along. Multiply batch and "
                     "shards by k_steps, which takes no more memory"},
    {.name = "amp",
     .is_on = &Strategy::amp,
     .conflicts = {{"dgc", "an overflow would stay in the gradients that are kept back"}},
     .wrappers = {kDdp}},
    {.name = "fp16_allreduce",
     .is_on = &Strategy::fp16_allreduce,
     .conflicts = {{"localsgd", kNoDenseGradients},
                   {"adaptive_localsgd", kNoDenseGradients},
                   {"dgc", kNoDenseGradients}},
     .not_in_steps = "the rounding would depend on the number of workers. Use a larger batch to "
                     "communicate less often"},
    {.name = "localsgd",
     .is_on = &Strategy::localsgd,
     .gradients = Gradients::kLocal,
     .conflicts = {{"adaptive_localsgd", "each sets the time between averages"},
                   {"dgc", kOwnUpdates},
                   {"lamb", "one needs SGD and the other Adam"},
                   {"sharding", kOwnUpdates}},
     .optimizers = {"SGD"},
     .not_in_steps = kDrift},
    {.name = "adaptive_localsgd",
     .is_on = &Strategy::adaptive_localsgd,
     .gradients = Gradients::kLocal,
     .conflicts = {{"dgc", kOwnUpdates},
                   {"lamb", "one needs SGD and the other Adam"},
                   {"sharding", kOwnUpdates}},
     .optimizers = {"SGD"},
     .not_in_steps = kDrift},
    {.name = "dgc",
     .is_on = &Strategy::dgc,
     .gradients = Gradients::kLocal,
     .conflicts = {{"lars", kWholeNorms}, {"lamb", kWholeNorms}, {"sharding", kOwnState}},
     .optimizers = {"SGD"},
     .above_zero = {"momentum"},
     .zero = {"dampening", "maximize"},
     .not_in_steps = "each rank keeps gradients back, which would be lost with it. Use a larger "
                     "batch to communicate less often"},
    {.name = "lars",
     .is_on = &Strategy::lars,
     .conflicts = {{"lamb", "each is an update rule"}},
     .optimizers = {"SGD"},
     .above_zero = {"momentum"},
     .zero = {"weight_decay", "maximize"},
     .wrappers = {kDdp}},
    {.name = "lamb",
     .is_on = &Strategy::lamb,
     .optimizers = {"Adam", "AdamW"},
     .zero = {"weight_decay"},
     .wrappers = {kDdp}},
    {.name = "sharding",
     .is_on = &Strategy::sharding,
     .optimizers = kElementwise,
     .wrappers = {kDdp},
     .not_in_steps = "a lost worker would take the only copy of its optimizer state along. Keep "
                     "the whole state on each worker"}};

/// Returns the name together with its older spelling, which the user may have written.
std::string both_names(const std::string& name) {
  for (const auto& [older, present] : older_names()) {
    if (present == name) return concat(name, " (", older, ')');
  }
  return name;
}

void check_optimizer(const Rule& rule, const TrainingSetup& around) {
  const std::string name = both_names(rule.name);
  if (!rule.optimizers.empty() && std::ranges::count(rule.optimizers, around.optimizer) == 0) {
    fail_invalid(name, " needs the optimizer to be ", rule.optimizers.size() > 1 ? "one of " : "",
                 join(rule.optimizers, ", "), ", not ", around.optimizer);
  }
  if (around.optimizer == "LBFGS" && !rule.is_in_model)
    fail_invalid(name, " cannot work with LBFGS, which computes several gradients in one step");
  for (const GroupSettings& group : around.groups) {
    for (const std::string& key : rule.above_zero) {
      if (setting(group, key) <= 0)
        fail_invalid(name, " needs an optimizer with ", key, " above 0");
    }
    for (const std::string& key : rule.zero) {
      if (setting(group, key) == 0) continue;
      fail_invalid(name, " needs an optimizer without ", key,
                   key == "weight_decay" ? concat(". Set ", rule.name, "_configs.", rule.name,
                                                  "_weight_decay instead")
                                         : "");
    }
  }
}

void check_model(const Rule& rule, const TrainingSetup& around) {
  if (rule.is_in_model && !around.submodules)
    fail_invalid(both_names(rule.name), " needs the model: give it to DistributedOptimizer");
  if (around.wrapper.empty() || std::ranges::count(rule.wrappers, around.wrapper) > 0) return;
  fail_invalid(both_names(rule.name), " cannot work under ", around.wrapper,
               ", which reduces the gradients itself. Use its own options, or convoy.DataParallel");
}

void check_exclusions(const std::string& name, const Names& excluded, const TrainingSetup& around,
                      bool (*matches)(const std::string&, const std::string&)) {
  const std::string field = name + "_configs.exclude_from_weight_decay";
  for (const std::string& part : excluded) {
    if (!around.submodules)
      fail_invalid(field, " needs the model, for its names: give it to DistributedOptimizer");
    if (std::ranges::none_of(around.parameters, [&](auto& own) { return matches(own, part); }))
      fail_invalid(field, " has '", part, "', which matches none of the optimizer's parameters");
  }
}

bool has_part(const std::string& name, const std::string& part) {
  return name.find(part) != std::string::npos;
}
bool has_end(const std::string& name, const std::string& end) { return name.ends_with(end); }

bool fits_pattern(const std::string& name, const std::string& pattern) {
  return std::ranges::equal(split(name, '.'), split(pattern, '.'), [](auto& part, auto& wanted) {
    return wanted == "*" || part == wanted;
  });
}

}  // namespace

double setting(const GroupSettings& group, const std::string& name) {
  const auto found = group.find(name);
  return found == group.end() ? 0 : found->second;
}

Names switches_on(const Strategy& strategy) {
  Names names;
  for (const Rule& rule : kRules) {
    if (strategy.*rule.is_on) names.push_back(rule.name);
  }
  return names;
}

Gradients gradients_under(const Strategy& strategy) {
  Gradients gradients = Gradients::kReducedInBackward;
  for (const Rule& rule : kRules) {
    if (strategy.*rule.is_on) gradients = std::max(gradients, rule.gradients);
  }
  return gradients;
}

void check_strategy(const Strategy& strategy, const TrainingSetup& around) {
  check_ranges(strategy);
  if (strategy.recompute && strategy.recompute_configs.checkpoints.empty()) {
    fail_invalid(both_names("recompute"), " needs the names of submodules in ",
                 both_names("recompute_configs.checkpoints"));
  }
  const Names on = switches_on(strategy);
  for (const Rule& rule : kRules) {
    for (const auto& [other, why] : rule.conflicts) {
      if (strategy.*rule.is_on && std::ranges::count(on, other) > 0)
        fail_invalid(both_names(rule.name), " and ", both_names(other),
                     " cannot be combined: ", why);
    }
  }
  for (const Rule& rule : kRules) {
    if (!(strategy.*rule.is_on)) continue;
    check_optimizer(rule, around);
    check_model(rule, around);
  }
  chosen_checkpoints(strategy, around);
  if (strategy.lars)
    check_exclusions("lars", strategy.lars_configs.exclude_from_weight_decay, around, has_part);
  if (strategy.lamb)
    check_exclusions("lamb", strategy.lamb_configs.exclude_from_weight_decay, around, has_end);
  if (strategy.amp && !strategy.amp_configs.use_loss_scaling &&
      strategy.amp_configs.dtype != "bfloat16") {
    fail_invalid(
        "amp without use_loss_scaling needs the dtype \"bfloat16\", since small gradients would "
        "become 0 in float16");
  }
  if (strategy.amp && !around.half_parameter.empty())
    fail_invalid("amp needs float32 weights, but '", around.half_parameter, "' has a half type");
  if (strategy.amp && !around.float16_gradient.empty()) {
    fail_invalid("amp cannot unscale the gradient of '", around.float16_gradient,
                 "': its grad_dtype is float16, in which small values would become 0. Use float32");
  }
  const std::int64_t degree = strategy.sharding_configs.sharding_degree;
  if (strategy.sharding && degree != 0 && degree != around.ranks) {
    fail_invalid("sharding_configs.sharding_degree is ", degree,
                 ", but the state is spread over all ", counted(around.ranks, "rank"),
                 ". Leave it out");
  }
}

void check_fits_steps(const Strategy& strategy) {
  for (const Rule& rule : kRules) {
    if (!(strategy.*rule.is_on) || rule.not_in_steps.empty()) continue;
    fail_invalid("job.steps cannot keep the same bits with ", rule.name, ": ", rule.not_in_steps,
                 ", or train with job.epochs");
  }
}

void refuse_second_strategy(const Strategy& present, const Strategy& added) {
  const auto listed = [](const Strategy& strategy) {
    Names names = switches_on(strategy);
    for (std::string& name : names) name = both_names(name);
    return names.empty() ? "the default strategy" : join(names, " and ");
  };
  fail_invalid("cannot add ", listed(added),
               ": the optimizer is already a DistributedOptimizer, with ", listed(present),
               ". Wrap it once, with all switches in one Strategy");
}

Names idle_settings(const Strategy& strategy) {
  const std::map<std::string, std::string> usual = strategy_values({});
  const std::map<std::string, std::string> values = strategy_values(strategy);
  Names names;
  for (const Rule& rule : kRules) {
    const auto is_changed = [&](const auto& field) {
      return field.first.starts_with(rule.name + "_configs.") &&
             field.second != usual.at(field.first);
    };
    if (!(strategy.*rule.is_on) && std::ranges::any_of(values, is_changed))
      names.push_back(rule.name);
  }
  return names;
}

Names chosen_checkpoints(const Strategy& strategy, const TrainingSetup& around) {
  Names chosen;
  if (!strategy.recompute) return chosen;
  for (const std::string& pattern : strategy.recompute_configs.checkpoints) {
    Names others;
    for (const auto& [name, can_be_called] : *around.submodules) {
      if (!fits_pattern(name, pattern)) {
        others.push_back(name);
      } else if (!can_be_called) {
        fail_invalid("recompute_configs.checkpoints has '", name,
                     "', which is only a container. Name its members, as in '", name, ".*'");
      } else if (std::ranges::count(chosen, name) == 0) {
        chosen.push_back(name);
      }
    }
    if (others.size() < around.submodules->size()) continue;
    const std::optional<std::string> near = closest(pattern, others);
    fail_invalid("recompute_configs.checkpoints has '", pattern,
                 "', which is no submodule of the model",
                 near ? concat(". Did you mean '", *near, "'?") : "");
  }
  return chosen;
}

bool lars_excludes(const Strategy& strategy, const std::string& parameter) {
  return std::ranges::any_of(strategy.lars_configs.exclude_from_weight_decay,
                             [&](const auto& part) { return has_part(parameter, part); });
}

bool lamb_excludes(const Strategy& strategy, const std::string& parameter) {
  return std::ranges::any_of(strategy.lamb_configs.exclude_from_weight_decay,
                             [&](const auto& end) { return has_end(parameter, end); });
}

}  // namespace convoy::train
