#include "train/comm/connections.h"

#include <future>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "train/comm/join.h"

namespace convoy::train {
namespace {

/// Once all ranks have come, connecting takes no longer than this.
constexpr std::chrono::milliseconds kTimeToConnect = 30s;

Connections connect_here(const protocol::Assignment& place, std::chrono::milliseconds timeout) {
  const StorePtr store = open_tcp_store({place.store_host, place.store_port}, place.rank,
                                        place.rank == 0, timeout, kTimeToConnect);
  // A peer may be long in its own code, so the ranks wait for each other before Gloo does.
  const TimePoint deadline = Clock::now() + timeout;
  for (std::int64_t come = store->add("come", 1); come < place.size; come = store->add("come", 0)) {
    if (Clock::now() > deadline)
      fail(ErrorKind::kTimeout, "only ", come, " of ", place.size, " workers came within ",
           seconds_text(timeout));
    check_interrupt();
    std::this_thread::sleep_for(std::min<Duration>(200us * place.size, 50ms));
  }
  const int nodes = static_cast<int>(place.workers_by_node.size());
  const auto connect = [&](const char* name, int rank, int size) {
    BackendPtr gloo = make_gloo(store, name, rank, size, kTimeToConnect, nodes == 1, place.host);
    gloo->setTimeout(timeout);
    return gloo;
  };
  Connections connections{store, connect("everyone", place.rank, place.size)};
  for (int node = 0, first = 0; nodes > 1 && node < nodes; first += place.workers_by_node[node++]) {
    if (first == place.rank)
      connections.leaders =
          nodes == place.size ? connections.everyone : connect("leaders", node, nodes);
  }
  return connections;
}

}  // namespace

Connections connect_generation(const protocol::Assignment& assignment,
                               std::chrono::milliseconds timeout) {
  const auto is_wanted = std::make_shared<bool>();
  std::packaged_task<Connections()> task([=, wanted = std::weak_ptr(is_wanted)] {
    const InterruptScope scope([&] {
      if (wanted.expired()) fail(ErrorKind::kPeerLost, "the team was given up");
    });
    return connect_here(assignment, timeout);
  });
  std::future<Connections> connected = task.get_future();
  std::thread(std::move(task)).detach();
  while (connected.wait_for(kWaitSlice) != std::future_status::ready) check_interrupt();
  Connections connections;
  translate_network_errors([&] { connections = connected.get(); });
  return connections;
}

void translate_network_errors(const std::function<void()>& action) {
  std::string cause;
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::runtime_error& error) {
    cause = error.what();
  }
  if (cause.find("Timed out") != std::string::npos)
    fail(ErrorKind::kTimeout, "another machine is late: ", cause);
  fail(ErrorKind::kPeerLost, "lost a peer on another machine: ", cause);
}

}  // namespace convoy::train
