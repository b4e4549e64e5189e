#pragma once

// What clients and servers say to each other. A request is an Op, a sequence number and the fields
// below. Its one reply is an outcome, and then the fields after the arrow or else an error's text.
//
// A client that has lost its connection sends its last request again, with the same number. The
// server remembers each client's last reply to any request but a pull, so nothing applies twice.

#include "base/clock.h"
#include "ps/message.h"

namespace convoy::ps {

inline constexpr std::int64_t kProtocolVersion = 1;
inline constexpr int kMaxServers = 4096;
inline constexpr int kMaxTrainers = 4096;

enum class Op : std::uint8_t {
  kHello,     ///< version, client, server, servers, rank, trainers, timeout in ms -> incarnation
  kDeclare,   ///< spec, whether it only changes the rate
  kDescribe,  ///< table -> spec, rows, bytes, steps
  kPull,      ///< table, Columns, create, keys -> values
  kPush,      ///< Change, Pace, staleness, and for each table: name, steps, keys, values
  kShrink,    ///< table, max_idle, min_count, decay -> rows dropped
  kBarrier,
  kStatus,   ///< -> the stamp of the save that the tables build on, rows, rows changed since
  kSave,     ///< directory, name, stamp, that of the parent or "" -> receipt, rows written
  kStage,    ///< directory, stamp, is_again, names from the full save on -> Saves::Staged
  kAdopt,    ///< whether to: otherwise what is staged is dropped
  kResumes,  ///< the directory of a loop that begins -> whether another client ran it
  kGoodbye,  ///< The last.
};

enum class Columns : std::uint8_t { kWeights, kState, kBoth };

enum class Change : std::uint8_t {
  kGradient,
  kDifference,  ///< Of geo mode, with optimizer state.
  kAssign,
  kAssignIfAbsent,
};

/// For whom a push waits.
enum class Pace : std::uint8_t { kNobody, kRound, kSlowest };

// The outcome codes. Each ErrorKind is sent as its value plus 1, which lies between these two.
inline constexpr std::int64_t kSucceeded = 0;
inline constexpr std::int64_t kDamaged = 100;

/// Replaces what `reply` holds.
void write_failure(net::Frame& reply, const std::exception& error);

/// Returns the fields of a reply. If the reply is an error, throws it with `who` as a prefix.
Reader read_reply(const net::Frame& reply, const std::string& who);

}  // namespace convoy::ps
