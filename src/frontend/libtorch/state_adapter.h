#pragma once

#include <convoy/state.h>

#include "train/state/captured.h"

namespace convoy::train {

/// Values under this key, at any depth of a state, are saved separately for each rank.
inline constexpr const char* kOwnKey = "convoy.own";

enum class Extras : std::uint8_t { kIgnored, kRefused };

/// Returns the adapter for a C++ state, which must outlive it. `extras` says what a load does with
/// entries that only the checkpoint has.
StateAdapter adapter_of(const State& state, Extras extras);

c10::impl::GenericDict make_dict();

/// Returns the parameters of the state's modules and optimizers, without duplicates.
std::vector<at::Tensor> parameters_in(const State& state);
std::vector<at::Tensor> buffers_in(const State& state);

/// Throws, naming the path, unless `stored` is a tensor that can be copied into `target`.
void check_tensor(const at::Tensor& target, const c10::IValue& stored, const std::string& path);

}  // namespace convoy::train
