#include "train/state/random.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>

#include "base/wire.h"

namespace convoy::train {
namespace {

template <typename Action>
auto with_generator(at::Device device, const Action& action) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return action(generator);
}

std::string state_of(at::Device device) {
  return bytes_of_tensor(
      with_generator(device, [](at::Generator& generator) { return generator.get_state(); }));
}

void restore(at::Device device, const std::string& state) {
  with_generator(device,
                 [&](at::Generator& generator) { generator.set_state(tensor_of_bytes(state)); });
}

}  // namespace

std::string get_random_state(at::Device device, const StateAdapter& adapter) {
  WireWriter out;
  out.text(state_of(at::kCPU)).text(c10::DeviceTypeName(device.type(), true));
  return out.text(device.is_cpu() ? "" : state_of(device)).text(adapter.get_random()).bytes();
}

void set_random_state(const std::string& state, at::Device device, const StateAdapter& adapter) {
  WireReader in(state);
  restore(at::kCPU, in.text());
  const bool is_same_kind = in.text() == c10::DeviceTypeName(device.type(), true);
  if (const std::string own = in.text(); is_same_kind && !device.is_cpu()) restore(device, own);
  if (const std::string other = in.text(); !other.empty()) adapter.set_random(other);
}

void seed_torch(std::uint64_t seed, at::Device device) {
  const auto set = [seed](at::Generator& generator) { generator.set_current_seed(seed); };
  with_generator(at::kCPU, set);
  if (!device.is_cpu()) with_generator(device, set);
}

at::Tensor tensor_of_bytes(const std::string& bytes) {
  return at::from_blob(const_cast<char*>(bytes.data()), std::ssize(bytes), at::kByte).clone();
}

std::string bytes_of_tensor(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace convoy::train
