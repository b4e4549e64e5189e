#include "train/session/state_transfer.h"

#include <cstring>
#include <list>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/wire.h"
#include "net/connection.h"
#include "telemetry/progress.h"

namespace convoy::train {

/// A part's bytes, or its encoded Label.
struct Blob {
  Memory data;
  std::uint64_t size = 0;

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(data.get()), size};
  }
};

namespace {

constexpr std::uint64_t kChunk = std::uint64_t{1} << 20;
constexpr std::size_t kChunksInFlight = 4;
constexpr std::size_t kSpareConnections = 64;
constexpr Duration kLongestSilence = 60s;

/// What one rank has.
struct Offer {
  net::Endpoint server;
  std::vector<Blob> blobs;
};

/// Pulls one rank's blobs. Each request holds the index of a blob and an offset in it.
class PartClient {
 public:
  /// `on_change` runs after each chunk, and after a failure.
  PartClient(net::Loop& loop, const Offer& offer, const std::string& token,
             const std::function<void()>& on_change)
      : offer_(offer), connection_(loop, offer.server, {.token = token}) {
    for (std::size_t blob = 0; blob < offer.blobs.size(); ++blob) {
      for (std::uint64_t offset = 0; offset < offer.blobs[blob].size; offset += kChunk)
        chunks_.emplace_back(blob, offset);
    }
    connection_.start({.on_open = [this] { ask(); },
                       .on_frame =
                           [this, on_change](const std::string& chunk) {
                             take(chunk);
                             on_change();
                           },
                       .on_close =
                           [this](const net::Closure& closure) {
                             if (is_done()) return;
                             fail(ErrorKind::kPeerLost, "lost a peer while pulling the state from ",
                                  net::to_string(offer_.server), ": ", closure.reason);
                           }});
  }

  [[nodiscard]] bool is_done() const { return got_ == chunks_.size(); }

 private:
  void ask() {
    for (; asked_ < std::min(chunks_.size(), got_ + kChunksInFlight); ++asked_)
      connection_.send(
          WireWriter().count(chunks_[asked_].first).count(chunks_[asked_].second).bytes());
  }

  void take(const std::string& chunk) {
    const auto [index, offset] = chunks_.at(got_++);
    const Blob& blob = offer_.blobs[index];
    if (chunk.size() != std::min(kChunk, blob.size - offset))
      fail_invalid("a chunk has the wrong size");
    std::memcpy(blob.data.get() + offset, chunk.data(), chunk.size());
    ask();
  }

  const Offer& offer_;
  net::Connection connection_;
  std::vector<std::pair<std::size_t, std::uint64_t>> chunks_;
  std::size_t asked_ = 0;
  std::size_t got_ = 0;
};

void pull(const std::vector<Offer>& offers, const protocol::Assignment& place) {
  net::Loop loop;
  std::list<PartClient> clients;
  TimePoint last_chunk = Clock::now();
  const auto on_change = [&] {
    last_chunk = Clock::now();
    if (std::ranges::all_of(clients, &PartClient::is_done)) loop.stop();
  };
  for (int rank = 0; rank < place.size; ++rank) {
    if (rank != place.rank && !offers[rank].blobs.empty())
      clients.emplace_back(loop, offers[rank], place.token, on_change);
  }
  if (clients.empty()) return;
  net::Timer timer(loop);
  const std::function<void()> look = [&] {
    check_interrupt();
    if (Clock::now() - last_chunk > kLongestSilence)
      fail(ErrorKind::kTimeout, "a transfer of the state has stalled");
    timer.after(kWaitSlice, look);
  };
  timer.after(kWaitSlice, look);
  loop.run();
}

void broadcast_blob(Communicator& ranks, int source, const Blob& blob) {
  std::vector<std::byte> unwanted(blob.data ? 0 : kChunk);
  for (std::uint64_t at = 0; at < blob.size; at += kChunk) {
    std::byte* chunk = blob.data ? blob.data.get() + at : unwanted.data();
    const auto bytes = static_cast<std::int64_t>(std::min(kChunk, blob.size - at));
    ranks.broadcast(at::from_blob(chunk, bytes, at::kByte), source);
    telemetry::own_progress().tick();
  }
}

/// Some of a Captured's tensors, possibly under other names.
struct Selection {
  std::vector<checkpoint::TensorInfo> tensors;
  std::vector<std::size_t> indices;

  checkpoint::TensorInfo& add(const Captured& captured, std::size_t index) {
    indices.push_back(index);
    return tensors.emplace_back(captured.tensors[index]);
  }

  [[nodiscard]] checkpoint::Image copy(Captured& captured, int part, int parts) const {
    checkpoint::Layout layout = plan_layout(tensors, part, parts, true);
    for (checkpoint::Layout::Origin& origin : layout.origins)
      origin.tensor = indices[origin.tensor];
    checkpoint::Image image{
        {}, map_anonymous(layout.header.file_size()), layout.header.file_size()};
    copy_part(layout, captured, image.data.get());
    return image;
  }
};

}  // namespace

/// Answers PartClients, on a thread of its own.
class PartServer {
 public:
  PartServer(const protocol::Assignment& place, std::vector<Blob> blobs)
      : blobs_(std::move(blobs)), most_connections_(kSpareConnections + place.size) {
    listener_ = net::Listener::open(loop_, {place.host, place.port}, {.token = place.token},
                                    [this](auto connection) { accept(std::move(connection)); });
    if (!listener_)
      fail(ErrorKind::kPeerLost, "the port ", place.port, " was taken by another program");
    thread_ = std::async(std::launch::async, [this] { loop_.run(); });
  }
  PartServer(const PartServer&) = delete;
  PartServer& operator=(const PartServer&) = delete;
  ~PartServer() {
    loop_.post([this] { loop_.stop(); });
    thread_.wait();
  }

 private:
  void accept(std::unique_ptr<net::Connection> accepted) {
    if (connections_.size() >= most_connections_) return;
    const auto connection = connections_.insert(connections_.end(), std::move(accepted));
    const auto answer = [this, connection](const std::string& frame) {
      WireReader request(frame);
      const Blob& blob = blobs_.at(request.integer());
      (*connection)->send(blob.bytes().substr(request.integer(), kChunk));
    };
    const auto forget = [this, connection](const net::Closure&) { connections_.erase(connection); };
    (*connection)->start({.on_open = [] {}, .on_frame = answer, .on_close = forget});
  }

  std::vector<Blob> blobs_;
  std::size_t most_connections_;
  net::Loop loop_;
  std::unique_ptr<net::Listener> listener_;
  std::list<std::unique_ptr<net::Connection>> connections_;
  std::future<void> thread_;
};

StateTransfer::StateTransfer(GroupMembership& membership) : membership_(membership) {}
StateTransfer::~StateTransfer() = default;

bool StateTransfer::is_in_background() const {
  const protocol::Assignment& place = membership_.assignment();
  return place.workers_by_node.size() > 1 && place.port != 0;
}

void StateTransfer::stop_serving() { server_.reset(); }

std::vector<checkpoint::Image> StateTransfer::run(std::vector<checkpoint::Image> own,
                                                  const std::vector<bool>& receivers) {
  const protocol::Assignment& place = membership_.assignment();
  std::vector<Blob> blobs;
  for (checkpoint::Image& image : own) {
    const auto label = std::make_shared<std::string>(image.label.encode());
    blobs.push_back({Memory(label, reinterpret_cast<std::byte*>(label->data())), label->size()});
    blobs.push_back({std::move(image.data), image.size});
  }
  WireWriter out;
  out.text(place.host).integer(place.port);
  for (const Blob& blob : blobs) out.flag(true).count(blob.size);

  std::vector<Offer> offers;
  const auto exchange = [&] {
    stop_serving();
    if (is_in_background() && !blobs.empty()) server_ = std::make_unique<PartServer>(place, blobs);
    Communicator& ranks = membership_.communicator();
    for (const std::string& text : gather_at(ranks, SyncPoint::kState, out.flag(false).bytes())) {
      const int rank = static_cast<int>(offers.size());
      WireReader in(text);
      Offer& offer = offers.emplace_back(Offer{{in.text(), static_cast<int>(in.integer())}});
      while (in.flag()) {
        Blob& blob =
            offer.blobs.emplace_back(Blob{.size = static_cast<std::uint64_t>(in.integer())});
        if (rank == place.rank) blob = blobs[offer.blobs.size() - 1];
        if (!blob.data && receivers[place.rank]) blob.data = map_anonymous(blob.size);
        if (!is_in_background()) broadcast_blob(ranks, rank, blob);
      }
    }
    if (is_in_background() && receivers[place.rank]) pull(offers, place);
  };
  if (!membership_.attempt(exchange, true)) throw TeamLost();

  std::vector<checkpoint::Image> parts;
  for (const Offer& offer : offers) {
    for (std::size_t i = 0; receivers[place.rank] && i < offer.blobs.size(); i += 2) {
      parts.push_back({checkpoint::Label::decode(offer.blobs[i].bytes()), offer.blobs[i + 1].data,
                       offer.blobs[i + 1].size});
    }
  }
  return parts;
}

checkpoint::Image image_of(Captured& captured, int part, int parts,
                           const std::vector<UnchangedTensor>& unchanged) {
  std::set<std::string> left_out;
  for (const UnchangedTensor& tensor : unchanged) left_out.insert(tensor.name);
  Selection changed;
  for (std::size_t index = 0; index < captured.tensors.size(); ++index) {
    if (!left_out.contains(captured.tensors[index].name)) changed.add(captured, index);
  }
  checkpoint::Image image = changed.copy(captured, part, parts);
  image.label = {.rank = part, .world_size = unchanged.empty() ? parts : parts + 1};
  if (part == 0) image.label.values = captured.values;
  return image;
}

checkpoint::Image image_of_unchanged(Captured& own, int parts,
                                     const std::vector<UnchangedTensor>& unchanged) {
  Selection selection;
  for (const UnchangedTensor& tensor : unchanged)
    selection.add(own, tensor.index).name = tensor.name;
  checkpoint::Image image = selection.copy(own, 0, 1);
  image.label = {.rank = parts, .world_size = parts + 1};
  return image;
}

}  // namespace convoy::train
