#pragma once

// Computes which processes a node starts for a roster, with their commands and variables. It reads
// the machine's CPUs and interfaces, and changes nothing.

#include "launch/spec/job_spec.h"

namespace convoy::launch {

enum class Role : std::uint8_t {
  kWorker,
  kServer,  ///< Is stopped, not waited for.
  kTuner,
  kPreHook,  ///< May fail.
  kHealthCheck,
  kForkServer,
};

struct WorkerPlan {
  Role role = Role::kWorker;
  int local_index = 0;
  std::string label;     ///< "rank 3", "server 0".
  std::string log_name;  ///< Relative to the log directory.
  std::vector<std::string> command;
  Environment variables;  ///< On top of the launcher's.
  /// Values too long for some programs' environments. Paddle reads them from a file.
  Environment overflow;
  std::vector<int> cpus;  ///< Empty: any.
};

/// Processes that start together, once the stage before has ended.
using Stage = std::vector<WorkerPlan>;

// A member's ports are: torch's store, Paddle's store, one for each worker, one for each server.
inline constexpr std::size_t kTorchPort = 0;
inline constexpr std::size_t kPaddlePort = 1;
inline constexpr std::size_t kFirstWorkerPort = 2;

/// How many ports a node offers for each roster.
std::size_t ports_needed(int workers, int servers);

std::vector<Stage> plan_attempt(const JobSpec& spec, const membership::JobState& state,
                                int node_rank);

/// A command of the user's, for `sh -c`.
WorkerPlan plan_shell_command(Role role, const std::string& command);

}  // namespace convoy::launch
