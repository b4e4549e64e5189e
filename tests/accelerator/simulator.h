#pragma once

// A simulated accelerator on torch's PrivateUse1, as strict as a GPU can be:
//
// - The host faults if it touches the device's memory.
// - Copies and collectives, and the kernels behind them, run only when something waits for them.
// - A copy to pinned memory arrives only when the host has waited for its stream or a later event.
// - A collective whose peer has died never ends, until the backend is aborted.
//
// Kernels are torch's CPU kernels, so results have the CPU's bits.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace simulator {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

// streams.cpp

/// The place in a stream up to which tasks had been queued at some moment.
struct Position {
  c10::StreamId stream = 0;
  std::uint64_t tasks = 0;
};

/// Returns false if it cannot run yet, and is then called again.
using Task = std::function<bool()>;

c10::StreamId& current_stream();
c10::StreamId new_stream();
Position end_of(c10::StreamId stream);
bool is_idle(c10::StreamId stream);

/// `on_arrival` runs once the host has waited for the task.
void enqueue(c10::StreamId stream, Task task, std::function<void()> on_arrival = nullptr);
void make_stream_wait(c10::StreamId stream, Position position);

/// Runs tasks up to `position` as far as they can run, and returns whether all have.
bool advance(Position position);
/// Runs the current stream's tasks, for a kernel that cannot be queued. The host sees nothing of
/// it.
void make_way_for_kernel();

/// These three count as host synchronisations. Waits with no new work in between count as one,
/// since only the first leaves the device idle.
bool poll_from_host(Position position);
void wait_from_host(Position position);
void wait_for_all_streams();

struct Counters {
  std::atomic<std::int64_t> synchronizations;
  std::atomic<std::int64_t> bytes;
  std::atomic<std::int64_t> peak_bytes;
  std::atomic<std::int64_t> bytes_to_host;
  std::atomic<std::int64_t> bytes_to_host_on_default_stream;
  std::atomic<std::int64_t> collectives;
};
Counters& counters();

// device.cpp

void register_device();
c10::Allocator* device_allocator();
const at::Generator& device_generator();
bool is_pinned(const void* address);
void resize_storage(const c10::Storage& storage, std::size_t bytes);

/// Returns a CPU tensor over the memory behind a tensor of the device.
at::Tensor behind(const at::Tensor& tensor);

// collectives.cpp

c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Store> store, int rank,
                                               int size);
/// Makes this process's next collective never start, on any backend.
void lose_next_collective();

}  // namespace simulator
