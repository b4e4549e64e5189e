#include "train/steps/transfer.h"

#include <cstring>
#include <list>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/wire.h"
#include "events/progress.h"
#include "net/connection.h"
#include "train/steps/doing_scope.h"

namespace convoy::train {
namespace {

constexpr std::uint64_t kChunk = std::uint64_t{1} << 20;
constexpr std::uint64_t kChunksInFlight = 8;
constexpr std::size_t kSpareConnections = 64;
constexpr Duration kLongestSilence = 60s;

/// A part, and then its label.
struct Parcel {
  Memory data;
  std::uint64_t part_size = 0;
  std::uint64_t size = 0;
};

Parcel pack_parcel(const std::function<void(Captured*)>& pack) {
  const DoingScope storing(events::Doing::kStoring);
  Captured captured(0);
  pack(&captured);
  const checkpoint::Layout layout = plan_layout(captured.tensors, 0, 1);
  const std::string label = checkpoint::Label{.values = captured.values}.encode();
  Parcel parcel{.part_size = layout.header.file_size(),
                .size = layout.header.file_size() + label.size()};
  parcel.data = map_anonymous(parcel.size);
  copy_part(layout, captured, parcel.data.get());
  std::memcpy(parcel.data.get() + parcel.part_size, label.data(), label.size());
  return parcel;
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

/// A frame from a taker is the offset of a chunk. The parcel's size says that it has all.
class ParcelServer {
 public:
  ParcelServer(const Place& place, const Parcel& parcel, std::int64_t takers)
      : parcel_(parcel), takers_(takers) {
    listener_ = net::Listener::open(loop_, place.own, {.token = place.token},
                                    [this](auto connection) { accept(std::move(connection)); });
    if (!listener_)
      fail(ErrorKind::kPeerLost, "the port ", place.own.port, " was taken by another program");
  }
  void serve() { run_watched(loop_, last_activity_ = Clock::now()); }

 private:
  void accept(std::unique_ptr<net::Connection> accepted) {
    if (connections_.size() >= kSpareConnections + static_cast<std::size_t>(takers_)) return;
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
    if (offset < parcel_.size) {
      connection.send({reinterpret_cast<const char*>(parcel_.data.get()) + offset,
                       std::min(kChunk, parcel_.size - offset)});
    } else if (--takers_ == 0) {
      loop_.stop();
    }
  }

  const Parcel& parcel_;
  std::int64_t takers_;
  TimePoint last_activity_;
  net::Loop loop_;
  std::unique_ptr<net::Listener> listener_;
  std::list<std::unique_ptr<net::Connection>> connections_;
};

void fetch_parcel(const net::Endpoint& donor, const std::string& token, const Parcel& parcel) {
  net::Loop loop;
  net::Connection connection(loop, donor, {.token = token});
  std::uint64_t asked = 0;
  std::uint64_t got = 0;
  std::string trouble;
  TimePoint last_activity = Clock::now();
  const auto ask = [&] {
    for (; asked < std::min(parcel.size, got + kChunksInFlight * kChunk); asked += kChunk)
      connection.send(WireWriter().count(asked).bytes());
    if (got < parcel.size) return;
    connection.send(WireWriter().count(got).bytes());
    loop.post([&] { loop.stop(); });
  };
  connection.start({.on_open = ask,
                    .on_frame =
                        [&](const std::string& chunk) {
                          if (chunk.size() != std::min(kChunk, parcel.size - got))
                            fail_invalid("a chunk has the wrong size");
                          std::memcpy(parcel.data.get() + got, chunk.data(), chunk.size());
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
  if (got < parcel.size)
    fail(ErrorKind::kPeerLost, "lost a peer while pulling the state from ", net::to_string(donor),
         ": ", trouble);
}

void broadcast_parcel(Link& link, int donor, const Parcel& parcel) {
  std::vector<std::byte> unwanted(parcel.data ? 0 : kChunk);
  for (std::uint64_t at = 0; at < parcel.size; at += kChunk) {
    link.broadcast(parcel.data ? parcel.data.get() + at : unwanted.data(),
                   std::min(kChunk, parcel.size - at), donor);
    events::own_progress().tick();
  }
}

}  // namespace

std::optional<checkpoint::Image> transfer_state(Lobby& lobby, int donor,
                                                const std::vector<bool>& needy,
                                                const std::function<void(Captured*)>& pack) {
  const Place& place = lobby.place();
  const bool by_connection = !place.one_machine && place.own.port != 0;
  Parcel parcel;
  std::optional<ParcelServer> server;
  if (place.rank == donor) {
    parcel = pack_parcel(pack);
    if (by_connection) server.emplace(place, parcel, std::ranges::count(needy, true));
  }
  const std::string offer = meet(lobby.link(), Meeting::kState,
                                 WireWriter()
                                     .count(parcel.part_size)
                                     .count(parcel.size)
                                     .text(place.own.host)
                                     .integer(place.own.port)
                                     .bytes())[donor];
  WireReader in(offer);
  parcel.part_size = in.integer();
  parcel.size = in.integer();
  if (needy[place.rank]) parcel.data = map_anonymous(parcel.size);
  if (!by_connection) {
    broadcast_parcel(lobby.link(), donor, parcel);
  } else if (server) {
    server->serve();
  } else if (needy[place.rank]) {
    fetch_parcel({in.text(), static_cast<int>(in.integer())}, place.token, parcel);
  }
  if (!needy[place.rank]) return std::nullopt;
  const std::string_view label(reinterpret_cast<const char*>(parcel.data.get()) + parcel.part_size,
                               parcel.size - parcel.part_size);
  return checkpoint::Image{checkpoint::Label::decode(label), parcel.data, parcel.part_size};
}

}  // namespace convoy::train
