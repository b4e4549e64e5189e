#include "train/comm/streams.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::train {

bool poll_until(const std::function<bool()>& is_done, Duration limit) {
  const TimePoint start = Clock::now();
  for (TimePoint checked = start; !is_done(); std::this_thread::sleep_for(20us)) {
    const TimePoint now = Clock::now();
    if (now - start > limit) return false;
    if (now - checked < kWaitSlice) continue;
    check_interrupt();
    checked = now;
  }
  return true;
}

c10::Event record_event(at::Device device) {
  c10::Event event(device.type());
  event.record(at::accelerator::getCurrentStream(device.index()));
  return event;
}

void wait_for_event(const c10::Event& event, Duration limit) {
  if (poll_until([&] { return event.query(); }, limit)) return;
  fail(ErrorKind::kSystem, "the device ", event.device().str(),
       " has not finished its work within ", seconds_text(limit));
}

c10::Stream side_stream_of(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

at::Tensor start_copy_to_host(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.scalar_type()).pinned_memory(true))
      .copy_(tensor, true);
}

}  // namespace convoy::train
