#pragma once

// The messages between a worker and its launcher. Both sides include these definitions.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace convoy::protocol {

/// Raise it whenever a message, the progress page or a snapshot's layout changes.
inline constexpr int kVersion = 4;
/// A longer traceback or cause is cut at its start, since its end names the error.
inline constexpr std::size_t kMaxTextBytes = std::size_t{8} << 10;

// From a worker to its launcher.

/// The worker has joined its process group.
struct Joined {
  int rank = 0;
  int world_size = 1;
  std::string device;
};
/// The worker is about to exit with an error.
struct Failing {
  std::string traceback;
};
/// Comes with the descriptor of the worker's telemetry::Progress page.
struct ProgressPage {};
/// From the hooks in torch. Comes with the descriptor of a telemetry::UpdatePage.
struct Updates {};
/// From the hooks in torch. The worker keeps the connection, and answers each byte on it with its
/// launch::GroupRecords as JSON.
struct FlightRecorder {};
/// The worker saves checkpoints, so a restart would resume.
struct Checkpointing {};
/// `convoy.init` has chosen this directory for the loops. It may overrule the launcher's flags.
struct SavePolicyChosen {
  std::string directory;
  bool sets_interval = false;
};
/// Comes with a snapshot's descriptor. A worker sends each of its own to the launcher's cache, and
/// the launcher answers WantSnapshots with those of earlier workers.
struct Snapshot {};
/// Comes with the descriptor of a sealed snapshot, which the launcher is to send to another node.
struct MirrorSnapshot {};
/// All ranks have a snapshot of their own, so the earlier workers' are no longer needed.
struct SnapshotWhole {
  std::string directory;
};
struct WantSnapshots {
  bool wait_until_stored = false;
};
/// A load has ended.
struct Restored {
  std::string directory;
  std::int64_t checkpoint = -1;  ///< The checkpoint's own step number, or -1 if there was none.
  std::int64_t steps = 0;        ///< The steps that the events had counted at its save.
  std::string id;
  std::string source;  ///< "memory", "mirror" or "storage".
  double seconds = 0;
};
/// A checkpoint is committed. Each rank reports that.
struct Stored {
  std::string directory;
  std::int64_t checkpoint = 0;
  std::int64_t steps = 0;
  int rank = 0;
  double seconds = 0;
};
/// A parameter server has stored its part of a checkpoint.
struct TablesStored {
  std::int64_t checkpoint = 0;
};
/// In a job with parameter servers: whether this process could be replaced while the others go on.
/// It says so again whenever it has made progress.
struct Replaceable {
  bool is_on = false;
};
/// Whether the worker saves on a stop signal. While it does, its children must not get the signal.
struct HandlesSignals {
  bool is_on = false;
};
/// The ranks have agreed to save and stop.
struct Stopping {
  int signal = 0;
  bool was_received_here = false;
};
/// The worker has entered `job.steps`. It keeps the connection, and gets its Assignments on it.
struct EnteredSteps {};
/// The worker can no longer reach the other workers of this generation.
struct TeamBroken {
  std::int64_t generation = 0;
  std::string cause;
};

// From the launcher.

/// A worker's rank in one generation, and how it reaches the other workers.
struct Assignment {
  std::int64_t generation = 0;
  int rank = 0;
  int size = 1;
  std::vector<int> workers_by_node;  ///< Ranks are numbered node by node. No count is 0.
  bool has_lost_workers = false;     ///< Since the generation before.
  bool has_absent_nodes = false;  ///< Some nodes of the job are still starting all their workers.
  std::string name;               ///< For this node's shared memory, and unique on its machine.
  std::string store_host;         ///< Rank 0 hosts the store there.
  int store_port = 0;
  std::string host;  ///< Where this worker may serve its state to a joiner.
  int port = 0;
  std::string token;
};
/// Ends the answer to WantSnapshots. See checkpoint::LentSnapshots.
struct SnapshotsLent {
  std::string passed_over;
  std::string host;
  int port = 0;
  std::string token;
};

/// What `decode` returns for any message from another version.
struct OtherVersion {
  int version = 0;
};

using Message =
    std::variant<Joined, Failing, ProgressPage, Checkpointing, SavePolicyChosen, Snapshot,
                 WantSnapshots, Restored, Stored, TablesStored, HandlesSignals, Stopping,
                 EnteredSteps, TeamBroken, MirrorSnapshot, SnapshotWhole, Updates, FlightRecorder,
                 Replaceable, Assignment, SnapshotsLent, OtherVersion>;

/// One JSON object, with the members `version`, `type` and `fields`.
std::string encode(const Message& message);

/// Returns nothing if the bytes are no message.
std::optional<Message> decode(std::string_view bytes);

}  // namespace convoy::protocol
