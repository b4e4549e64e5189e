#pragma once

#include "train/state/captured.h"

namespace convoy::train {

/// Returns the state of torch's generators for the CPU and for `device`, and of the front end's own
/// generators.
std::string get_random_state(at::Device device, const StateAdapter& adapter);
void set_random_state(const std::string& state, at::Device device, const StateAdapter& adapter);

/// Seeds torch's generators for the CPU and for `device`.
void seed_torch(std::uint64_t seed, at::Device device);

at::Tensor tensor_of_bytes(const std::string& bytes);
std::string bytes_of_tensor(const at::Tensor& tensor);

}  // namespace convoy::train
