#pragma once

// The client's side of a launcher's snapshot server. Each connection is a net::Stream with one
// request, whose first frame has kSnapshotRequestVersion, the SnapshotRequest and its fields:
//
//   kRead    directory, id, generation, rank, offset, length. The server sends those bytes.
//   kMirror  the sender's host and port, a name for the slot, the part's size, and the label. The
//            server answers, the client sends the part, and the server answers again. An answer is
//            empty, or else the reason for a refusal.

#include "checkpoint/snapshot.h"
#include "net/address.h"

namespace convoy::checkpoint {

enum class SnapshotRequest : std::uint8_t { kRead, kMirror };

inline constexpr std::int64_t kSnapshotRequestVersion = 1;
/// A part travels in frames of this size.
inline constexpr std::size_t kSnapshotFrameBytes = std::size_t{1} << 20;
inline constexpr Duration kSnapshotFrameTimeout = 30s;

inline TimePoint frame_deadline() { return Clock::now() + kSnapshotFrameTimeout; }

/// Reads from the part that `label` describes. Throws Damage if that fails.
void read_remote_part(const net::Endpoint& server, const std::string& token, const Label& label,
                      fs::Range range, const fs::Sink& sink);

/// Sends a worker's snapshot to `server`, and returns how long its bytes took. Returns nothing if
/// the worker has refilled the snapshot meanwhile.
std::optional<Duration> send_mirror(const net::Endpoint& server, const std::string& token,
                                    const net::Endpoint& sender, const std::string& slot,
                                    const LiveSnapshot& snapshot, const LiveSnapshot::Stamp& stamp);

/// Whether a launcher still listens there.
bool is_serving(const net::Endpoint& server);

}  // namespace convoy::checkpoint
