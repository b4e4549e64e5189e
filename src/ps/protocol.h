#pragma once

// What clients and servers say to each other. A request is an Op, a sequence number and the fields
// below. Its one reply is an outcome, and then the fields after the arrow or else an error's text.
//
// A client that has lost its connection sends its last request again, with the same number. The
// server remembers each client's last reply to any request but a pull, so nothing applies twice.

#include "base/clock.h"
#include "ps/message.h"

namespace convoy::ps {

inline constexpr std::int64_t kProtocolVersion = 2;
inline constexpr int kMaxServers = 4096;
inline constexpr int kMaxTrainers = 4096;

enum class Op : std::uint8_t {
  kHello,       ///< version, client, server, servers, rank, trainers, timeout in ms, Greeting
                ///< -> incarnation
  kDeclare,     ///< spec, whether it only changes the rate
  kDescribe,    ///< table -> spec, rows, bytes, steps
  kPull,        ///< for each table: name, Columns, create, keys
                ///< -> for each table: values; then whether any row was created
  kPush,        ///< Change, Pace, staleness, rate factor, scale, and for each table: name, steps,
                ///< keys, values -> sum of squares, the count of changes by clients without a log
  kShrink,      ///< table, max_idle, min_count, decay -> rows dropped
  kBarrier,     ///< a note -> trainer 0's note, how many trainers have been replaced, that count
  kStatus,      ///< -> the stamp of the save that the tables build on, rows, rows changed since
  kBeginSave,   ///< stamp, that of the parent or "" -> files, rows
  kWriteSave,   ///< directory, name, stamp, the first file's number, all servers' files -> receipts
  kStage,       ///< directory, stamp, is_again, names from the full save on -> Saves::Staged
  kAdopt,       ///< Adoption
  kResumes,     ///< the directory of a loop that begins -> whether another client ran it
  kRestore,     ///< a ReplayOffer -> the stamp of the save that the server has loaded
  kBeginEpoch,  ///< loop, epoch
  kGoodbye,     ///< The last.
};

/// What a client says of itself.
struct Greeting {
  bool keeps_log = false;       ///< It can send its requests again to a server's replacement.
  bool is_replay = false;       ///< This connection is for that.
  bool is_replacement = false;  ///< It takes the place of a lost trainer.
};

/// What one trainer can send again to a server's replacement. Saves are named by their stamps, and
/// "" is the job's start.
struct ReplayOffer {
  std::string directory;             ///< Of `stored`.
  std::string stored;                ///< The newest save that it knows to be committed.
  std::vector<std::string> reaches;  ///< The saves since which it has all its requests.
};

/// What becomes of the tables that a server has read from a save.
enum class Adoption : std::uint8_t {
  kDrop,
  kResume,   ///< A rate from `set_lr` stays, unless the table is now declared with another rate.
  kNewRun,   ///< All tables get the rate with which they are now declared.
  kRestore,  ///< They count as declared, with the options that were saved.
};

enum class Columns : std::uint8_t { kWeights, kState, kBoth };

enum class Change : std::uint8_t {
  kGradient,
  kDifference,  ///< Of geo mode, with optimizer state.
  kAssign,
  kAssignIfAbsent,
  kMeasure,   ///< Of a round: the server keeps the mean gradient, and returns its sum of squares.
  kMeasured,  ///< Of a round, with no tables: that mean times the scale is the step's gradient.
};

/// For whom a push waits.
enum class Pace : std::uint8_t { kNobody, kRound, kSlowest };

// The outcome codes. Each ErrorKind is sent as its value plus 1, which lies between these two.
inline constexpr std::int64_t kSucceeded = 0;
inline constexpr std::int64_t kDamaged = 100;
constexpr std::int64_t outcome_of(ErrorKind kind) { return static_cast<std::int64_t>(kind) + 1; }

/// Replaces what `reply` holds.
void write_failure(net::Frame& reply, const std::exception& error);

/// Returns the fields of a reply. If the reply is an error, throws it with `who` as a prefix.
Reader read_reply(const net::Frame& reply, const std::string& who);

}  // namespace convoy::ps
