#include "train/comm/join.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <netdb.h>
#include <sys/socket.h>

#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "protocol/channel.h"
#include "train/compat/distributed.h"

namespace convoy::train {
namespace {

/// A socket for a store that only this machine uses. Torch would listen on every interface.
/// With `may_be_open`, a port in use is left to torch, which shares this process's server on it.
std::optional<int> bind_if_loopback(const net::Endpoint& endpoint, bool may_be_open) {
  if (endpoint.host != "127.0.0.1") return std::nullopt;
  Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(endpoint.port),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    if (may_be_open && errno == EADDRINUSE) return std::nullopt;
    fail_errno("rank 0 cannot listen on ", net::to_string(endpoint));
  }
  return socket.release();
}

/// Torch's client would sleep up to seconds between tries, and could not be interrupted.
void wait_for_host(const net::Endpoint& endpoint, int rank, Duration timeout) {
  const TimePoint deadline = Clock::now() + timeout;
  while (!net::accepts_connections(endpoint)) {
    if (Clock::now() > deadline) {
      fail(ErrorKind::kTimeout, "rank ", rank, " could not reach rank 0 at ",
           net::to_string(endpoint), " within ", seconds_text(timeout));
    }
    check_interrupt();
    std::this_thread::sleep_for(kWaitSlice);
  }
}

/// A job that was meant for GPUs would otherwise train on the CPU without a word.
void refuse_unusable_gpus(bool is_built_for_accelerators) {
  const Environment environment = current_environment();
  // Many processors have AMD's graphics built in, so those count only for a torch that is for them.
  const bool for_rocm = at::detail::getCUDAHooks().hasROCM();
  const std::optional<std::string> variable = visible_gpus(environment, for_rocm);
  if (!variable) return;
  fail(ErrorKind::kSystem, "this machine has a GPU, but torch cannot use it: ",
       is_built_for_accelerators ? "its driver is missing, broken or too old for this torch"
                                 : "this torch is built for the CPU alone",
       ". Run `convoy doctor`. To train on the CPU, give `init` the device \"cpu\", or set ",
       *variable, " to an empty value");
}

bool has_lost_its_server(c10d::TCPStore& client) {
  try {
    client.getNumKeys();
    return false;
  } catch (const c10::DistNetworkError&) {
    return true;
  }
}

/// Returns whether `store` had lost its server, and is now connected to the next on that port.
bool reconnect_if_closed(const StorePtr& store, int rank, int size,
                         std::chrono::milliseconds timeout) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  if (prefixed == nullptr) return false;
  StorePtr& inner = PrefixStoreAccess::inner_of(*prefixed);
  auto* client = dynamic_cast<c10d::TCPStore*>(inner.get());
  if (client == nullptr) return reconnect_if_closed(inner, rank, size, timeout);
  if (!has_lost_its_server(*client)) return false;
  wait_for_host({client->getHost(), client->getPort()}, rank, timeout);
  // A server that torch has started waits until it has counted all clients that name a size.
  inner = c10::make_intrusive<c10d::TCPStore>(
      client->getHost(),
      c10d::TCPStoreOptions{.port = client->getPort(), .numWorkers = size, .timeout = timeout});
  return true;
}

}  // namespace

c10::Device take_device(const Placement& placement, std::optional<c10::Device> wanted) {
  if (placement.is_server) return c10::kCPU;
  if (wanted && wanted->is_cpu()) return *wanted;
  const auto type = at::accelerator::getAccelerator(false);
  const int count = type ? at::accelerator::deviceCount() : 0;
  if (!wanted && count == 0) {
    refuse_unusable_gpus(type.has_value());
    return c10::kCPU;
  }
  if (count == 0 || (wanted && wanted->type() != type)) {
    fail_invalid("the device ", wanted->str(), " was asked for, but torch sees none of that kind");
  }
  const int index = wanted && wanted->has_index() ? wanted->index() : placement.device_index;
  if (index < 0 || index >= count) {
    fail_invalid("rank ", placement.rank, " needs accelerator ", index, ", but torch sees ", count,
                 ". Start fewer workers on this node, or give `init` the device \"cpu\"");
  }
  at::accelerator::setDeviceIndex(static_cast<c10::DeviceIndex>(index));
  return {*type, static_cast<c10::DeviceIndex>(index)};
}

StorePtr open_tcp_store(const net::Endpoint& endpoint, int rank, bool hosts, Duration wait,
                        std::chrono::milliseconds timeout, bool may_be_open) {
  allow_all_descriptors();  // The usual soft limit of 1,024 is too low for 500 ranks.
  if (!hosts) wait_for_host(endpoint, rank, wait);
  const c10d::TCPStoreOptions options{
      .port = static_cast<std::uint16_t>(endpoint.port),
      .isServer = hosts,
      .waitWorkers = false,
      .timeout = timeout,
      .multiTenant = true,
      .masterListenFd = hosts ? bind_if_loopback(endpoint, may_be_open) : std::nullopt};
  return c10::make_intrusive<c10d::TCPStore>(endpoint.host, options);
}

StorePtr open_store(const Placement& placement, std::chrono::milliseconds timeout, bool is_again) {
  if (timeout <= 0ms) fail_invalid("the timeout must be above 0");
  if (!placement.store) return c10::make_intrusive<c10d::HashStore>();
  if (placement.replaces_a_trainer) return c10::make_intrusive<UnsharedStore>();
  const bool hosts = placement.rank == 0 && !placement.launcher_hosts_store;
  // torchrun keeps its store, and the keys in it, across restarts.
  const auto attempt = lookup(current_environment(), "TORCHELASTIC_RESTART_COUNT").value_or("0");
  return c10::make_intrusive<c10d::PrefixStore>(
      "attempt_" + attempt,
      open_tcp_store(*placement.store, placement.rank, hosts, timeout, timeout, is_again));
}

GroupPtr remake_default_group(const StorePtr& store, int rank, int size,
                              std::chrono::milliseconds timeout) {
  try {
    return make_process_group(store, rank, size, timeout);
  } catch (const std::exception&) {
    if (!reconnect_if_closed(store, rank, size, timeout)) throw;
  }
  return make_process_group(store, rank, size, timeout);
}

void report_failing(const std::string& traceback) {
  protocol::report(protocol::Failing{traceback});
}

}  // namespace convoy::train
