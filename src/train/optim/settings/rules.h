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

/// What a strategy is to work with.
struct TrainingSetup {
  std::string optimizer;  ///< As torch names its class.
  std::vector<GroupSettings> groups;
  std::string wrapper;  ///< "DistributedDataParallel" or "FSDP", if one reduces the gradients.
  int ranks = 1;
  std::vector<std::string> parameters;
  std::string half_parameter;    ///< One that is float16 or bfloat16, if any is.
  std::string float16_gradient;  ///< One whose gradient is float16, if any has that.
  /// Each with whether it can be called. Nothing without a model.
  std::optional<std::vector<std::pair<std::string, bool>>> submodules;
};

enum class Gradients : std::uint8_t {
  kReducedInBackward,
  kReducedAtTheStep,
  kLocal,  ///< A switch sends something else in their place.
};

/// The names of the switches that are on, in the order in which they wrap the update.
std::vector<std::string> switches_on(const Strategy& strategy);
Gradients gradients_under(const Strategy& strategy);

void check_strategy(const Strategy& strategy, const TrainingSetup& around);
void check_fits_steps(const Strategy& strategy);
/// For an optimizer that has `present` already.
[[noreturn]] void refuse_second_strategy(const Strategy& present, const Strategy& added);

/// The switches that are off, although their settings were changed.
std::vector<std::string> idle_settings(const Strategy& strategy);

/// The submodules that `recompute_configs.checkpoints` names.
std::vector<std::string> chosen_checkpoints(const Strategy& strategy, const TrainingSetup& around);

bool lars_excludes(const Strategy& strategy, const std::string& parameter);
bool lamb_excludes(const Strategy& strategy, const std::string& parameter);

}  // namespace convoy::train
