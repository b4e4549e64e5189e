#pragma once

// What the nodes of a job write to their store.
//
// Each node keeps one NodeRecord, under its lease. One node, the leader, reads all of those and
// writes the JobState by compare-and-swap. The others read only that, so a change costs each node a
// fixed number of requests however large the job is.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace convoy::membership {

/// A worker ends with this code to ask for a relaunch that costs no restart.
inline constexpr int kRelaunchCode = 102;

struct NodeRange {
  int min = 1;
  int max = 1;

  bool operator==(const NodeRange&) const = default;
};

/// What the nodes of one job must agree on.
struct Terms {
  std::string job_id;
  std::string mode;
  NodeRange nodes;

  bool operator==(const Terms&) const = default;
};

/// A node as a roster lists it.
struct Member {
  std::string id;       ///< New for each start of a launcher.
  std::string name;     ///< Its host name.
  std::string address;  ///< Where its peers reach it.
  int workers = 0;
  int servers = 0;
  std::vector<int> ports;  ///< New for each generation.
  int snapshot_port = 0;   ///< Where it takes mirrors, if the job has snapshots. 0: nowhere.

  bool operator==(const Member&) const = default;
};

struct Failure {
  std::string summary;   ///< One line: who, where, and how it ended.
  std::string evidence;  ///< Its traceback or last lines.
  int exit_code = 1;
  std::int64_t time = 0;          ///< Wall clock, in microseconds.
  bool bystander = false;         ///< It failed because a peer went away.
  bool resumable = false;         ///< The workers had named a checkpoint directory.
  std::int64_t stored_step = -1;  ///< The highest step that its node knows to be in a checkpoint.

  /// What the failure means for the job, such as "the job failed". In a live job, a failure ends
  /// the job only if this is set.
  std::string consequence;
  /// The restarts that its node has spent in this attempt on replacing single processes.
  int replacements = 0;

  bool operator==(const Failure&) const = default;
};

enum class Activity : std::uint8_t {
  kPreparing,  ///< No worker runs, and the node is not ready for more yet.
  kReady,      ///< No worker runs, and its ports are fresh.
  kUnhealthy,
  kRunning,
  kDone,  ///< Its workers have all succeeded.
  kStopping,
};

/// What a member or a spare knows of the last roster. It lets the job continue after the store has
/// lost its keys.
struct LastRoster {
  std::string run;
  std::int64_t generation = 0;
  int rank = -1;
  int roster_size = 0;
  int restarts = 0;
  NodeRange nodes;

  bool operator==(const LastRoster&) const = default;
};

struct NodeRecord {
  Member member;
  Terms terms;
  int wanted_rank = -1;
  bool hosts_store = false;

  std::string run;              ///< The run and the generation that the node last saw,
  std::int64_t generation = 0;  ///< and to which the next five fields refer.
  Activity activity = Activity::kPreparing;
  bool prepared_late = false;  ///< It began to prepare only once the next roster needed it.
  std::optional<Failure> failure;
  std::optional<std::string> regroup_reason;  ///< Set if the node asks for a new generation.
  std::string health_problem;                 ///< Why it is unhealthy.

  bool is_in_loop = false;  ///< All its workers have entered `job.steps`.
  int leaving_with = -1;    ///< The code that it is about to exit with.
  LastRoster last_roster;
  /// Over all rosters that it was a member or a spare of, in any run.
  std::int64_t highest_generation = 0;

  bool operator==(const NodeRecord&) const = default;
};

enum class Phase : std::uint8_t {
  kForming,   ///< Waiting for enough nodes to be ready.
  kRunning,   ///< The roster's workers run.
  kStopping,  ///< The workers are being stopped. Then the leader decides what follows.
  kFinished,
};

/// A node that must exit, and why.
struct Eviction {
  std::string id;
  std::string reason;
  int exit_code = 0;

  bool operator==(const Eviction&) const = default;
};

struct JobState {
  std::string run;  ///< Tells the uses of one job id apart.
  Terms terms;
  NodeRange nodes;  ///< The terms' range, until `convoy scale` changes it.
  int max_restarts = 0;

  /// The job has entered `job.steps`. Its workers now outlive a generation, and `Member::workers`
  /// counts only the workers that are in the loop.
  bool is_live = false;
  bool is_ending = false;  ///< It is live, and a member has succeeded.

  Phase phase = Phase::kForming;
  std::int64_t generation = 0;         ///< The roster's number; 0 before the first.
  std::vector<Member> roster;          ///< By node rank. Outside kRunning, the last one.
  std::vector<std::string> completed;  ///< Members that may go, their workers having succeeded.
  std::vector<std::string> spares;     ///< Other nodes that were here while the whole roster was.
  int restarts = 0;
  std::int64_t stored_step = -1;      ///< The highest stored step that any failure has reported.
  int failures_without_progress = 0;  ///< The failures since `stored_step` last rose.

  std::string reason;              ///< For the last change of phase.
  std::optional<Failure> failure;  ///< What set off the stop, if a worker did.
  bool has_lost_a_node = false;  ///< A node has vanished without notice, and that set off the stop.
  int announcements = 0;         ///< Counts the changes of `announcement`.
  std::string announcement;      ///< The report that every node prints.
  int exit_code = 0;

  std::string waiting;  ///< What the job is waiting for.
  std::vector<Eviction> evictions;

  bool operator==(const JobState&) const = default;
};

/// What `convoy scale`, `drain` and `stop` ask of the leader.
struct Command {
  enum class Kind : std::uint8_t { kScale, kDrain, kStop };
  Kind kind = Kind::kStop;
  std::string run;
  NodeRange nodes;
  std::string node_id;
};

/// "3" or "2:8".
std::string to_string(NodeRange range);

/// "node abcdef (host7)".
std::string label(const Member& member);

/// Whether `a` should be reported instead of `b`. A failure with a consequence ranks first, then a
/// request to relaunch, then any other. Next, a cause ranks above a bystander; then the earlier
/// wins.
bool outranks(const Failure& a, const Failure& b);

/// The consequence and the summary on one line, and the evidence beneath.
std::string report_of(const Failure& failure, const std::string& consequence);

/// The member's node rank, or -1.
int rank_in(const std::vector<Member>& roster, const std::string& id);

}  // namespace convoy::membership
