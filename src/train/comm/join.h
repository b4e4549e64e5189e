#pragma once

// The steps of joining a job, which `convoy::init` and Python's `convoy.init` share.

#include <c10/core/Device.h>

#include "train/comm/placement.h"
#include "train/comm/process_group.h"

namespace convoy::train {

/// Chooses the worker's device, and makes an accelerator the current one.
c10::Device take_device(const Placement& placement, std::optional<c10::Device> wanted);

/// Hosts a TCPStore or connects to one. A client waits up to `wait` for the host, and can be
/// interrupted. With `may_be_open`, the host's process may still be serving on that port.
StorePtr open_tcp_store(const net::Endpoint& endpoint, int rank, bool hosts, Duration wait,
                        std::chrono::milliseconds timeout, bool may_be_open = false);

/// The store at which the ranks meet. Rank 0 hosts it, unless the launcher does. `is_again` says
/// that this process has had a default group before.
StorePtr open_store(const Placement& placement, std::chrono::milliseconds timeout,
                    bool is_again = false);

/// Like `make_process_group`, for a default group that replaces a destroyed one. A rank that runs
/// ahead of rank 0 may connect to the old group's store just before that store closes. This
/// function then reconnects the rank.
GroupPtr remake_default_group(const StorePtr& store, int rank, int size,
                              std::chrono::milliseconds timeout);

/// Whether `convoy::init` has returned in this process.
bool has_joined();

void report_failing(const std::string& traceback);

}  // namespace convoy::train
