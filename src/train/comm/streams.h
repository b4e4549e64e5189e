#pragma once

// Waiting for an accelerator's stream, and reading from it without a wait.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <functional>

#include "base/clock.h"

namespace convoy::train {

/// Polls `is_done`, and returns false if `limit` passes first. Unlike a wait inside the device's
/// driver, this can be interrupted.
bool poll_until(const std::function<bool()>& is_done, Duration limit);

/// Returns an event that follows all work that has been queued on the device's current stream.
c10::Event record_event(at::Device device);

/// Throws an error of the kind kSystem if the event is not reached within `limit`.
void wait_for_event(const c10::Event& event, Duration limit);

/// Returns a stream of the device that is not the current one.
c10::Stream side_stream_of(at::Device device);

/// Queues a copy into pinned memory. It may be read once a later event of the current stream has
/// been reached. A CPU tensor is returned as it is.
at::Tensor start_copy_to_host(const at::Tensor& tensor);

}  // namespace convoy::train
