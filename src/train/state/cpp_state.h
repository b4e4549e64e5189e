#pragma once

#include <convoy/state.h>

#include "train/state/captured.h"

namespace convoy::train {

struct InnerOptimizer;
struct UnitState;

/// What stands under this key, at any depth of a state, is each rank's own.
inline constexpr const char* kOwnKey = "convoy.own";

enum class Extras : std::uint8_t { kIgnored, kRefused };

/// The front over a C++ state, which must outlive it. `extras` concerns the entries that only the
/// checkpoint has.
Front front_of(const State& state, Extras extras);

c10::impl::GenericDict make_dict();

/// Of a module and of the optimizers, each once.
std::vector<at::Tensor> parameters_in(const State& state);
std::vector<at::Tensor> buffers_in(const State& state);

void flush_optimizers(const State& state);

std::string class_name_of(torch::optim::Optimizer& optimizer);
InnerOptimizer inner_of(const std::shared_ptr<torch::optim::Optimizer>& optimizer);

/// A strategy's state, in an optimizer's state dict.
c10::IValue with_strategy_state(const c10::IValue& dict, Stepper& stepper);
std::map<std::string, UnitState> strategy_state_in(const c10::IValue& dict);

/// What the optimizer will hold after its first step, if that is still to come.
std::uint64_t state_bytes_to_come(torch::optim::Optimizer& optimizer);

/// Throws, naming the path, unless `stored` is a tensor that can be copied into `target`.
void check_tensor(const at::Tensor& target, const c10::IValue& stored, const std::string& path);

}  // namespace convoy::train
