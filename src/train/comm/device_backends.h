#pragma once

// Which of torch's backends carries the tensors of each kind of accelerator: NCCL, XCCL, or one
// that a vendor's plug-in has registered. Python fills this registry from torch's own.

#include <functional>

#include "train/comm/gloo.h"

namespace convoy::train {

struct BackendRequest {
  StorePtr store;
  int rank = 0;
  int size = 1;
  std::chrono::milliseconds timeout{};
  /// The backend serves one generation of `job.steps`, and must be fit to be aborted at any time.
  bool is_abortable = false;
};

using MakeBackend = std::function<BackendPtr(const BackendRequest&)>;

/// An empty `make` means that the tensors of this device travel through the host, by Gloo.
void register_device_backend(at::DeviceType type, MakeBackend make);
MakeBackend device_backend_for(at::DeviceType type);

/// For C++ programs, which have no registry of torch's to ask. NCCL's code lies in a library of its
/// own, loaded at its first use, so that one build of Convoy runs with any build of torch.
void register_native_backends();

/// Keeps torch's NCCL monitor from ending this process 8 minutes after a peer's loss. Each group
/// reads the variables when it is made, and the first group's monitor acts for all groups.
void disable_nccl_monitor();
bool is_nccl_monitor_on();

}  // namespace convoy::train

/// The only entry point of libconvoy_nccl.so.
extern "C" void convoy_make_nccl(const convoy::train::BackendRequest& request,
                                 convoy::train::BackendPtr& backend);
