#pragma once

// The channel on which a worker reports to its launcher: a Unix socket of its own, named in
// CONVOY_CHANNEL, that carries one JSON object a message.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace convoy::protocol {

inline constexpr const char* kChannelVariable = "CONVOY_CHANNEL";

/// A longer field keeps its end, where a traceback has its cause.
inline constexpr std::size_t kMaxFieldBytes = std::size_t{8} << 10;

/// The worker has joined its process group. Fields: rank, world_size, device.
inline constexpr const char* kJoined = "joined";
/// The worker is about to end with an error. Field: traceback.
inline constexpr const char* kFailing = "failing";

/// The worker has named a checkpoint directory. Fields, if in `init`: directory, sets_interval.
inline constexpr const char* kCheckpointing = "checkpointing";
/// With a snapshot's descriptor: from the worker for safe keeping, or in answer to the next.
inline constexpr const char* kSnapshot = "snapshot";
/// Asks for the snapshots of earlier workers. Field: settled, 1 to wait until they are stored.
inline constexpr const char* kWantSnapshots = "want_snapshots";
/// The worker has no more use for those. Fields: directory; if it loaded one, step, steps, from.
inline constexpr const char* kRestored = "restored";
/// A checkpoint is committed. Fields: directory, step, steps, part, microseconds.
inline constexpr const char* kStored = "stored";
/// A parameter server has stored its part of a checkpoint. Field: step.
inline constexpr const char* kTablesStored = "tables_stored";
/// Whether the worker saves on a stop signal, which its children must then be spared. Field: on.
inline constexpr const char* kHandlesSignals = "handles_signals";
/// The ranks have agreed to stop. Fields: signal; own, 1 if this worker got it.
inline constexpr const char* kStopping = "stopping";

/// With the descriptor of the worker's Progress page.
inline constexpr const char* kProgress = "progress";
/// The worker has entered `job.steps`. It keeps this connection, and gets its teams on it.
inline constexpr const char* kEntered = "entered";
/// To a worker: its place in a generation. `plan_team` lists the fields.
inline constexpr const char* kTeam = "team";
/// The worker can no longer reach its team. Fields: generation, cause.
inline constexpr const char* kBroken = "broken";
/// The fork server is ready, or its spare is. Each keeps its connection for orders.
inline constexpr const char* kForkServer = "template";
inline constexpr const char* kSpare = "spare";

struct Event {
  std::string type;
  std::map<std::string, std::string> fields;

  /// A field, or nothing or 0 where it is missing.
  [[nodiscard]] std::string text(const std::string& name) const;
  [[nodiscard]] std::int64_t integer(const std::string& name) const;

  bool operator==(const Event&) const = default;
};

std::string encode(const Event& event);

/// Nothing if `message` is not an event of a version that this build knows.
std::optional<Event> decode(std::string_view message);

/// Sends the event to this process's launcher. Returns false where there is none to take it.
bool report(const Event& event, const std::vector<int>& descriptors = {});

/// The same, for an event that is answered: returns the connection, or none.
Fd ask(const Event& event, const std::vector<int>& descriptors = {});

}  // namespace convoy::protocol
