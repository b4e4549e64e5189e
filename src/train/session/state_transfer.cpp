#include "train/session/state_transfer.h"

#include <cstring>
#include <list>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/wire.h"
#include "net/connection.h"
#include "telemetry/phase_scope.h"
#include "telemetry/progress.h"

namespace convoy::train {
namespace {

constexpr std::uint64_t kChunk = std::uint64_t{1} << 20;
constexpr std::uint64_t kChunksInFlight = 8;
constexpr std::size_t kSpareConnections = 64;
constexpr Duration kLongestSilence = 60s;

/// The bytes of a checkpoint part, followed by its encoded Label.
struct SerializedState {
  Memory data;
  std::uint64_t part_size = 0;
  std::uint64_t size = 0;
};

SerializedState serialize_state(const std::function<void(Captured*)>& pack) {
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  Captured captured(0);
  pack(&captured);
  const checkpoint::Layout layout = plan_layout(captured.tensors, 0, 1);
  const std::string label = checkpoint::Label{.values = captured.values}.encode();
  SerializedState state{.part_size = layout.header.file_size(),
                        .size = layout.header.file_size() + label.size()};
  state.data = map_anonymous(state.size);
  copy_part(layout, captured, state.data.get());
  std::memcpy(state.data.get() + state.part_size, label.data(), label.size());
  return state;
}

/// Runs the loop until it is stopped, or has been idle for too long.
void run_watched(net::Loop& loop, const TimePoint& last_activity) {
  net::Timer timer(loop);
  const std::function<void()> look = [&] {
    check_interrupt();
    if (Clock::now() - last_activity > kLongestSilence)
      fail(ErrorKind::kTimeout, "a transfer of the state has stalled");
    timer.after(kWaitSlice, look);
  };
  timer.after(kWaitSlice, look);
  loop.run();
}

/// Serves the state in chunks. Each frame from a receiver holds the offset of the chunk that it
/// wants. An offset equal to the state's size means that the receiver has everything.
class StateServer {
 public:
  StateServer(const protocol::Assignment& place, const SerializedState& state,
              std::int64_t receivers)
      : state_(state), receivers_(receivers) {
    listener_ = net::Listener::open(loop_, {place.host, place.port}, {.token = place.token},
                                    [this](auto connection) { accept(std::move(connection)); });
    if (!listener_)
      fail(ErrorKind::kPeerLost, "the port ", place.port, " was taken by another program");
  }
  void serve() { run_watched(loop_, last_activity_ = Clock::now()); }

 private:
  void accept(std::unique_ptr<net::Connection> accepted) {
    if (connections_.size() >= kSpareConnections + static_cast<std::size_t>(receivers_)) return;
    const auto connection = connections_.insert(connections_.end(), std::move(accepted));
    (*connection)
        ->start({.on_open = [] {},
                 .on_frame =
                     [this, connection](const std::string& frame) { answer(**connection, frame); },
                 .on_close =
                     [this, connection](const net::Closure&) { connections_.erase(connection); }});
  }

  void answer(net::Connection& connection, const std::string& frame) {
    last_activity_ = Clock::now();
    const auto offset = static_cast<std::uint64_t>(WireReader(frame).integer());
    if (offset < state_.size) {
      connection.send({reinterpret_cast<const char*>(state_.data.get()) + offset,
                       std::min(kChunk, state_.size - offset)});
    } else if (--receivers_ == 0) {
      loop_.stop();
    }
  }

  const SerializedState& state_;
  std::int64_t receivers_;
  TimePoint last_activity_;
  net::Loop loop_;
  std::unique_ptr<net::Listener> listener_;
  std::list<std::unique_ptr<net::Connection>> connections_;
};

void fetch_state(const net::Endpoint& source, const std::string& token,
                 const SerializedState& state) {
  net::Loop loop;
  net::Connection connection(loop, source, {.token = token});
  std::uint64_t asked = 0;
  std::uint64_t got = 0;
  std::string trouble;
  TimePoint last_activity = Clock::now();
  const auto ask = [&] {
    for (; asked < std::min(state.size, got + kChunksInFlight * kChunk); asked += kChunk)
      connection.send(WireWriter().count(asked).bytes());
    if (got < state.size) return;
    connection.send(WireWriter().count(got).bytes());
    loop.post([&] { loop.stop(); });
  };
  connection.start({.on_open = ask,
                    .on_frame =
                        [&](const std::string& chunk) {
                          if (chunk.size() != std::min(kChunk, state.size - got))
                            fail_invalid("a chunk has the wrong size");
                          std::memcpy(state.data.get() + got, chunk.data(), chunk.size());
                          got += chunk.size();
                          last_activity = Clock::now();
                          ask();
                        },
                    .on_close =
                        [&](const net::Closure& closure) {
                          trouble = closure.reason;
                          loop.stop();
                        }});
  run_watched(loop, last_activity);
  if (got < state.size)
    fail(ErrorKind::kPeerLost, "lost a peer while pulling the state from ", net::to_string(source),
         ": ", trouble);
}

void broadcast_state(Communicator& ranks, int source, const SerializedState& state) {
  std::vector<std::byte> unwanted(state.data ? 0 : kChunk);
  for (std::uint64_t at = 0; at < state.size; at += kChunk) {
    std::byte* chunk = state.data ? state.data.get() + at : unwanted.data();
    const auto bytes = static_cast<std::int64_t>(std::min(kChunk, state.size - at));
    ranks.broadcast(at::from_blob(chunk, bytes, at::kByte), source);
    telemetry::own_progress().tick();
  }
}

}  // namespace

std::optional<checkpoint::Image> transfer_state(GroupMembership& membership, int source,
                                                const std::vector<bool>& receivers,
                                                const std::function<void(Captured*)>& pack) {
  const protocol::Assignment& place = membership.assignment();
  const bool by_connection = place.workers_by_node.size() > 1 && place.port != 0;
  SerializedState state;
  std::optional<StateServer> server;
  if (place.rank == source) {
    state = serialize_state(pack);
    if (by_connection) server.emplace(place, state, std::ranges::count(receivers, true));
  }
  const std::string offer = gather_at(membership.communicator(), SyncPoint::kState,
                                      WireWriter()
                                          .count(state.part_size)
                                          .count(state.size)
                                          .text(place.host)
                                          .integer(place.port)
                                          .bytes())[source];
  WireReader in(offer);
  state.part_size = in.integer();
  state.size = in.integer();
  if (receivers[place.rank]) state.data = map_anonymous(state.size);
  if (!by_connection) {
    broadcast_state(membership.communicator(), source, state);
  } else if (server) {
    server->serve();
  } else if (receivers[place.rank]) {
    fetch_state({in.text(), static_cast<int>(in.integer())}, place.token, state);
  }
  if (!receivers[place.rank]) return std::nullopt;
  const std::string_view label(reinterpret_cast<const char*>(state.data.get()) + state.part_size,
                               state.size - state.part_size);
  return checkpoint::Image{checkpoint::Label::decode(label), state.data, state.part_size};
}

}  // namespace convoy::train
