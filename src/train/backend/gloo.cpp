#include "train/backend/gloo.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace convoy::train {

BackendPtr make_gloo(const StorePtr& store, const std::string& prefix, int rank, int size,
                     std::chrono::milliseconds timeout, bool one_machine) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options =
      one_machine ? Gloo::Options::create(timeout) : Gloo::Options::create_default(timeout);
  if (one_machine) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  return c10::make_intrusive<Gloo>(c10::make_intrusive<c10d::PrefixStore>(prefix, store), rank,
                                   size, options);
}

}  // namespace convoy::train
