#include "checkpoint/snapshot_requests.h"

#include "base/interrupt.h"
#include "base/wire.h"
#include "net/stream.h"

namespace convoy::checkpoint {
namespace {

constexpr Duration kConnectTimeout = 5s;
/// The server first has to allocate the memory.
constexpr Duration kTimeToAccept = 60s;

WireWriter request_of(SnapshotRequest kind) {
  return WireWriter().integer(kSnapshotRequestVersion).integer(static_cast<int>(kind));
}

}  // namespace

void read_remote_part(const net::Endpoint& server, const std::string& token, const Label& label,
                      fs::Range range, const fs::Sink& sink) {
  try {
    const Fd socket = net::connect_tcp(server, Clock::now() + kConnectTimeout);
    net::Stream stream(socket.get(), net::Framing::Side::kClient, token, frame_deadline());
    WireWriter request = request_of(SnapshotRequest::kRead);
    request.text(label.directory).text(label.id.name()).integer(label.generation);
    stream.send(request.integer(label.rank).count(range.offset).count(range.length).bytes(),
                frame_deadline());
    net::Frame frame;
    for (std::uint64_t left = range.length; left > 0; left -= frame.size()) {
      stream.receive(frame, std::min<std::uint64_t>(left, kSnapshotFrameBytes), frame_deadline());
      sink(frame.view());
    }
  } catch (const Error& error) {
    throw Damage(concat("cannot read the part of rank ", label.rank, " from the launcher at ",
                        net::to_string(server), ": ", error.what()));
  }
}

std::optional<Duration> send_mirror(const net::Endpoint& server, const std::string& token,
                                    const net::Endpoint& sender, const std::string& slot,
                                    const LiveSnapshot& snapshot,
                                    const LiveSnapshot::Stamp& stamp) {
  std::string bytes(stamp.label_size, '\0');
  const auto read = [&](std::uint64_t offset) {
    check_interrupt();
    return snapshot.read(offset, bytes) && snapshot.stamp() == stamp;
  };
  if (!read(stamp.part_size)) return std::nullopt;
  const Fd socket = net::connect_tcp(server, Clock::now() + kConnectTimeout);
  net::mark_as_background_traffic(socket);
  net::Stream stream(socket.get(), net::Framing::Side::kClient, token, frame_deadline());
  const auto expect_consent = [&](TimePoint deadline) {
    net::Frame answer;
    stream.receive(answer, kSnapshotFrameBytes, deadline);
    if (answer.size() > 0) fail(ErrorKind::kSystem, answer.view());
  };
  WireWriter request = request_of(SnapshotRequest::kMirror);
  request.text(sender.host).integer(sender.port).text(slot).count(stamp.part_size).text(bytes);
  stream.send(request.bytes(), frame_deadline());
  expect_consent(Clock::now() + kTimeToAccept);
  const TimePoint start = Clock::now();
  for (std::uint64_t offset = 0; offset < stamp.part_size; offset += bytes.size()) {
    bytes.resize(std::min<std::uint64_t>(stamp.part_size - offset, kSnapshotFrameBytes));
    if (!read(offset)) return std::nullopt;
    stream.send(bytes, frame_deadline());
  }
  expect_consent(frame_deadline());
  return Clock::now() - start;
}

bool is_serving(const net::Endpoint& server) {
  try {
    return static_cast<bool>(net::connect_tcp(server, Clock::now() + kConnectTimeout));
  } catch (const net::Broken&) {
    return false;
  }
}

}  // namespace convoy::checkpoint
