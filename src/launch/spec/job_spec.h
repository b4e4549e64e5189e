#pragma once

// The single description of a job. Only options/ knows Paddle's and torchrun's flag spellings.

#include <algorithm>
#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/environment.h"
#include "launch/machine/cpus.h"
#include "launch/machine/devices.h"
#include "membership/policy.h"
#include "membership/records.h"
#include "store/etcd_store.h"

namespace convoy::launch {

inline constexpr int kMaxNodes = 4096;
inline constexpr int kMaxProcessesPerNode = 1024;

enum class Stream : std::uint8_t { kOut = 1, kErr = 2 };
enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning };

/// torchrun's "3" or "0:1,1:2": a sum of Streams for all local ranks, or for each.
struct StreamChoice {
  int all = 0;
  std::map<int, int> by_local_rank;

  [[nodiscard]] bool has(int local_rank, Stream stream) const {
    const auto own = by_local_rank.find(local_rank);
    return ((own == by_local_rank.end() ? all : own->second) & static_cast<int>(stream)) != 0;
  }
};

/// What ties a launcher that was started over ssh to the driver in the user's terminal.
struct DriverLink {
  int socket = -1;           ///< It becomes readable when the connection is lost.
  bool is_terminal = false;  ///< Whether the driver shows the output on a terminal.
  /// Takes the launcher's own messages, in place of stderr.
  std::function<void(const std::string& text, bool is_job_wide)> say;
};

struct LogSpec {
  std::string directory;  ///< Absolute.
  bool directory_was_given = false;
  bool overwrite = false;
  LogLevel level = LogLevel::kInfo;
  StreamChoice redirects;  ///< To a file of its own, and not to the console.
  StreamChoice tee;        ///< To a file of its own, and to the console.
  std::string prefix_template;
  std::optional<std::set<int>> console_ranks;
  std::map<Stream, std::vector<std::string>> filters;
  std::string tensorboard;  ///< Where to write the logged numbers for TensorBoard, if anywhere.
  std::optional<DriverLink> driver;
};

struct DashboardSpec {
  net::Endpoint address;  ///< Numeric.
  bool port_was_given = false;
};

struct StoreSpec {
  enum class Kind : std::uint8_t { kInProcess, kEmbedded, kEtcd };
  Kind kind = Kind::kInProcess;
  /// With port 0, this node hosts on any free port and prints it.
  std::vector<net::Endpoint> endpoints;
  /// By default, the first launcher on the machine with that address hosts.
  std::optional<bool> is_host;
  std::string token;

  std::optional<net::TlsFiles> tls;
  std::string user;
  std::string password;
  bool is_paddle_elastic = false;  ///< It was named by --elastic_server.

  [[nodiscard]] store::EtcdOptions etcd_options(Duration request_timeout) const {
    return {endpoints, tls, user, password, request_timeout};
  }
};

/// A list of endpoints that the user gave for a role.
struct FixedEndpoints {
  std::vector<net::Endpoint> all;
  std::vector<int> own;  ///< The indices in `all` of this node's endpoints.
};

enum class Tuner : std::uint8_t { kNone, kThenRun, kOnly };
struct JobSpec {
  std::vector<std::string> command;
  Environment environment;         ///< The launcher's, which workers inherit.
  Environment extra;               ///< Variables that flags add for every process.
  std::vector<std::string> notes;  ///< What the user should know about their flags.
  /// The flags that only the script's loops act on, by name, each with its origin.
  std::map<std::string, std::string> loop_flags;
  bool dry_run = false;

  membership::Terms terms;
  membership::Policy policy;
  StoreSpec store;
  std::string address;  ///< Where peers reach this node. Empty: found from the route to the store.
  int wanted_rank = -1;

  bool parameter_server = false;
  int replay_limit_mb = 2000;  ///< Of requests that each trainer keeps for a server's replacement.
  int workers = 1;
  int servers = 0;
  std::string role = "default";
  FixedEndpoints fixed_workers;
  FixedEndpoints fixed_servers;
  std::optional<int> first_worker_port;  ///< Each node's workers count up from it.
  std::optional<int> master_port;
  std::optional<int> gloo_port;

  Tuner tuner = Tuner::kNone;
  std::string auto_parallel_config;
  std::string pre_hook;
  std::string health_check;
  Duration health_timeout = 60s;

  Devices devices;
  std::vector<int> selected_devices;  ///< Positions among `devices.labels`.
  std::string paddle_backend;
  bool virtual_local_rank = false;
  bool legacy_variables = false;
  NumaBinding numa = NumaBinding::kNone;

  std::vector<int> stop_signals;
  std::vector<int> preempt_signals;  ///< Those of them on which workers save, beside SIGTERM.
  Duration grace = 30s;
  std::optional<Duration> hang_timeout;  ///< 0: never. By default it adapts, under `job.steps`.
  Duration hang_report = 300s;  ///< After how long a hang is diagnosed. 0: only before a kill.
  std::string event_command;
  Duration event_timeout = 30s;
  bool has_torch_hooks = true;
  std::optional<Duration> chaos;  ///< The mean time between kills.
  bool has_warm_restarts = true;
  std::vector<std::string> preload;
  LogSpec logs;
  std::optional<DashboardSpec> dashboard;

  /// Whether workers save on this signal before they stop.
  [[nodiscard]] bool is_save_signal(int signal) const {
    return signal == SIGTERM || std::ranges::count(preempt_signals, signal) != 0;
  }
};

}  // namespace convoy::launch
