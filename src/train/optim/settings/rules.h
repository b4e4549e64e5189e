#pragma once

// Which switches go together, and what each asks of the optimizer, the model and the loop. Every
// check throws an invalid-argument error that names the fields.

#include <convoy/strategy.h>

#include <map>
#include <optional>

namespace convoy::train {

/// The numbers of one of an optimizer's parameter groups. A flag is 0 or 1.
using GroupSettings = std::map<std::string, double>;
double setting(const GroupSettings& group, const std::string& name);

/// The optimizer, the model and the job that a strategy is checked against.
struct TrainingSetup {
  std::string optimizer;  ///< As torch names its class.
  std::vector<GroupSettings> groups;
  std::string wrapper;  ///< "DistributedDataParallel" or "FSDP", if one reduces the gradients.
  int ranks = 1;
  std::vector<std::string> parameters;
  std::string half_parameter;    ///< The name of a float16 or bfloat16 parameter, if any.
  std::string float16_gradient;  ///< The name of a parameter with a float16 gradient, if any.
  /// Each submodule's name, and whether it can be called. Nothing if no model was given.
  std::optional<std::vector<std::pair<std::string, bool>>> submodules;
};

enum class Gradients : std::uint8_t {
  kReducedInBackward,
  kReducedAtTheStep,
  kLocal,  ///< Gradients are not reduced, since a switch sends something else instead.
};

/// The names of the switches that are on, in the order in which they wrap the update.
std::vector<std::string> switches_on(const Strategy& strategy);
Gradients gradients_under(const Strategy& strategy);

void check_strategy(const Strategy& strategy, const TrainingSetup& around);
void check_fits_steps(const Strategy& strategy);
/// Throws the error for an optimizer that already has the strategy `present`.
[[noreturn]] void refuse_second_strategy(const Strategy& present, const Strategy& added);

/// The switches that are off, although their settings were changed.
std::vector<std::string> idle_settings(const Strategy& strategy);

/// The submodules that `recompute_configs.checkpoints` names.
std::vector<std::string> chosen_checkpoints(const Strategy& strategy, const TrainingSetup& around);

bool lars_excludes(const Strategy& strategy, const std::string& parameter);
bool lamb_excludes(const Strategy& strategy, const std::string& parameter);

}  // namespace convoy::train
