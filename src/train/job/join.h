#pragma once

// The steps of joining a job, which `convoy::init` and Python's `convoy.init` share.

#include <c10/core/Device.h>

#include "train/backend/gloo.h"
#include "train/job/placement.h"

namespace convoy::train {

/// Chooses the worker's device, and makes an accelerator the current one.
c10::Device take_device(const Placement& placement, std::optional<c10::Device> wanted);

/// A client waits for the host for `wait`, in a way that can be interrupted.
StorePtr open_tcp_store(const net::Endpoint& endpoint, int rank, bool hosts, Duration wait,
                        std::chrono::milliseconds timeout);

/// The store at which the ranks meet. Rank 0 hosts it, unless the launcher does.
StorePtr open_store(const Placement& placement, std::chrono::milliseconds timeout);

/// Whether `convoy::init` has returned in this process.
bool has_joined();

void report_joined(int rank, int world_size, c10::Device device);
void report_failing(const std::string& traceback);

}  // namespace convoy::train
