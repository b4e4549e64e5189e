#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace convoy::train {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// A Gloo group whose keys lie under `prefix`. It listens on loopback for `one_machine`, and
/// otherwise where GLOO_SOCKET_IFNAME, or else `address`, or else the host name points.
BackendPtr make_gloo(const StorePtr& store, const std::string& prefix, int rank, int size,
                     std::chrono::milliseconds timeout, bool one_machine,
                     const std::string& address = "");

}  // namespace convoy::train
