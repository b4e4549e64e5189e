#pragma once

#include <convoy/state.h>

#include "train/state/captured.h"

namespace convoy::train {

/// What stands under this key, at any depth of a state, is each rank's own.
inline constexpr const char* kOwnKey = "convoy.own";

enum class Extras : std::uint8_t { kIgnored, kRefused };

/// The front over a C++ state, which must outlive it. `extras` concerns the entries that only the
/// checkpoint has.
StateAdapter adapter_of(const State& state, Extras extras);

c10::impl::GenericDict make_dict();

/// Of the modules and of the optimizers, each once.
std::vector<at::Tensor> parameters_in(const State& state);
std::vector<at::Tensor> buffers_in(const State& state);

/// Throws, naming the path, unless `stored` is a tensor that can be copied into `target`.
void check_tensor(const at::Tensor& target, const c10::IValue& stored, const std::string& path);

}  // namespace convoy::train
