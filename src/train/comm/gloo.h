#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace convoy::train {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// Creates a Gloo group whose store keys start with `prefix`. With `one_machine` it listens on
/// loopback. Otherwise it uses GLOO_SOCKET_IFNAME, or else `address`, or else the host name.
BackendPtr make_gloo(const StorePtr& store, const std::string& prefix, int rank, int size,
                     std::chrono::milliseconds timeout, bool one_machine,
                     const std::string& address = "");

}  // namespace convoy::train
