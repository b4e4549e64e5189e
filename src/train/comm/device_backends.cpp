#include "train/comm/device_backends.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "base/environment.h"
#include "base/error.h"

namespace convoy::train {
namespace {

struct BackendRegistry {
  std::mutex mutex;
  std::map<at::DeviceType, MakeBackend> factories;
};

BackendRegistry& backend_registry() {
  static auto* const registry = new BackendRegistry();  // Python's factories must outlive Python.
  return *registry;
}

BackendPtr make_nccl(const BackendRequest& request) {
  void* library = ::dlopen("libconvoy_nccl.so", RTLD_NOW);
  void* entry = library != nullptr ? ::dlsym(library, "convoy_make_nccl") : nullptr;
  if (entry == nullptr) {
    fail_invalid("cannot use NCCL: ", ::dlerror(),
                 ". Build Convoy where CUDA's headers are installed, or set "
                 "CONVOY_DEVICE_BACKEND=gloo");
  }
  BackendPtr backend;
  reinterpret_cast<decltype(&convoy_make_nccl)>(entry)(request, backend);
  return backend;
}

}  // namespace

void register_device_backend(at::DeviceType type, MakeBackend make) {
  const std::scoped_lock lock(backend_registry().mutex);
  backend_registry().factories[type].swap(make);
}

MakeBackend device_backend_for(at::DeviceType type) {
  BackendRegistry& registry = backend_registry();
  const std::scoped_lock lock(registry.mutex);
  return registry.factories[type];
}

void register_native_backends() {
  const std::string name = lookup(current_environment(), "CONVOY_DEVICE_BACKEND").value_or("nccl");
  if (name != "nccl" && name != "gloo")
    fail_invalid("in a C++ program CONVOY_DEVICE_BACKEND must be nccl or gloo, not '", name, '\'');
  if (name == "nccl") register_device_backend(at::kCUDA, make_nccl);
}

void disable_nccl_monitor() {
  ::setenv("TORCH_NCCL_ENABLE_MONITORING", "0", 0);
  ::setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", 0);
  ::setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "600", 0);  // For a team's connection, in seconds.
}

bool is_nccl_monitor_on() {
  return lookup(current_environment(), "TORCH_NCCL_ENABLE_MONITORING") != "0";
}

}  // namespace convoy::train
