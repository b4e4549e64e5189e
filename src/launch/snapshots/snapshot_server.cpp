#include "launch/snapshots/snapshot_server.h"

#include <algorithm>
#include <cstring>

#include "base/interrupt.h"
#include "checkpoint/snapshot_requests.h"

namespace convoy::launch {
namespace {

using checkpoint::frame_deadline;
using checkpoint::kSnapshotFrameBytes;

constexpr std::size_t kMostConnections = 4096;
constexpr std::size_t kMostMirrors = 4096;
constexpr Duration kTimeToGreet = 5s;
/// A mirror's request holds its label, with the state's plain values.
constexpr std::size_t kLongestRequest = checkpoint::kMaxManifestBytes + kSnapshotFrameBytes;

}  // namespace

SnapshotServer::SnapshotServer(net::Loop& loop, const net::Endpoint& address, std::string token)
    : token_(std::move(token)),
      listener_(net::listen_tcp(address)),
      watch_(loop, listener_.get(), [this] { accept(); }) {}

void SnapshotServer::accept() {
  connections_.remove_if([](auto& task) { return task.wait_for(0s) == std::future_status::ready; });
  while (Fd socket = net::accept_tcp(listener_.get())) {
    if (connections_.size() >= kMostConnections) continue;
    try {
      connections_.push_back(std::async(
          std::launch::async,
          [this, socket = std::move(socket)]() mutable { serve(Fd(std::move(socket))); }));
    } catch (const std::system_error&) {
      return;  // There is no thread to spare. The client sees its connection close.
    }
  }
}

/// An error only closes the connection. The client reports it.
void SnapshotServer::serve(const Fd& socket) {
  const InterruptScope scope([this] {
    if (is_closing_) fail(ErrorKind::kSystem, "the launcher is ending");
  });
  net::Stream stream(socket.get(), net::Framing::Side::kServer, token_,
                     Clock::now() + kTimeToGreet);
  net::Frame frame;
  stream.receive(frame, kLongestRequest, frame_deadline());
  WireReader request(frame.view());
  if (request.integer() != checkpoint::kSnapshotRequestVersion) return;
  const bool is_read = request.integer() == static_cast<int>(checkpoint::SnapshotRequest::kRead);
  is_read ? serve_read(stream, request) : receive_mirror(stream, request);
}

void SnapshotServer::offer(std::vector<checkpoint::Image> images) {
  const std::scoped_lock lock(mutex_);
  offered_ = std::move(images);
}

void SnapshotServer::serve_read(net::Stream& stream, WireReader& request) {
  const std::tuple<std::string, std::string, std::int64_t, std::int64_t> wanted{
      request.text(), request.text(), request.integer(), request.integer()};
  checkpoint::Image image;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(offered_, [&](const checkpoint::Image& each) {
      const checkpoint::Label& label = each.label;
      return wanted == std::tuple(label.directory, label.id.name(), label.generation, label.rank);
    });
    if (found == offered_.end()) return;
    image = {.data = found->data, .size = found->size};
  }
  const std::string_view rest = image.bytes().substr(request.integer());
  const std::string_view bytes = rest.substr(0, request.integer());
  for (std::size_t offset = 0; offset < bytes.size(); offset += kSnapshotFrameBytes) {
    check_interrupt();
    stream.send(bytes.substr(offset, kSnapshotFrameBytes), frame_deadline());
  }
}

void SnapshotServer::receive_mirror(net::Stream& stream, WireReader& request) {
  const net::Endpoint origin{request.text(), static_cast<int>(request.integer())};
  const std::string slot = request.text();
  const auto size = static_cast<std::uint64_t>(request.integer());
  const std::string encoded_label = request.text();
  const checkpoint::Label label = checkpoint::Label::decode(encoded_label);
  const std::pair key(label.generation, slot);
  checkpoint::Snapshot snapshot;
  {
    const std::scoped_lock lock(mutex_);
    if (label.generation <= taken_generation_ || mirrors_.size() >= kMostMirrors) return;
    if (auto earlier = mirrors_.extract(key)) snapshot = std::move(earlier.mapped().snapshot);
  }
  const std::uint64_t bytes = size + encoded_label.size();
  const bool is_allowed = size <= snapshot.capacity() + available_memory() / 2;
  if (!is_allowed ||
      (bytes > snapshot.capacity() && !snapshot.reserve(bytes + kSnapshotFrameBytes)))
    return stream.send("it has too little memory for " + size_text(size), frame_deadline());
  stream.send("", frame_deadline());

  std::byte* out = snapshot.begin_filling();
  net::Frame frame;
  for (std::uint64_t offset = 0; offset < size; offset += frame.size()) {
    check_interrupt();
    stream.receive(frame, std::min<std::uint64_t>(size - offset, kSnapshotFrameBytes),
                   frame_deadline());
    std::memcpy(out + offset, frame.data(), frame.size());
  }
  snapshot.mark_as_mirror();
  snapshot.seal(label.id.step, size, encoded_label);
  checkpoint::Image image = snapshot.image().value();
  {
    const std::scoped_lock lock(mutex_);
    if (label.generation <= taken_generation_) return;
    mirrors_.insert_or_assign(key, HeldPart{std::move(snapshot), std::move(image), origin});
  }
  stream.send("", frame_deadline());
}

std::vector<HeldPart> SnapshotServer::take_mirrors(std::int64_t generation) {
  const std::scoped_lock lock(mutex_);
  taken_generation_ = std::max(taken_generation_, generation);
  std::vector<HeldPart> parts;
  while (!mirrors_.empty() && mirrors_.begin()->first.first <= generation)
    parts.push_back(std::move(mirrors_.extract(mirrors_.begin()).mapped()));
  return parts;
}

}  // namespace convoy::launch
