#pragma once

#include <list>

#include "launch/process/worker.h"

namespace convoy::launch {

/// Finds the worker that hangs, has it print its stacks, and kills it.
///
/// It measures time by counting its own polls, so a job that is suspended as a whole has not hung.
class Watchdog {
 public:
  Watchdog(net::Loop& loop, std::list<Worker>& workers, const JobSpec& spec)
      : workers_(workers),
        limit_(spec.hang_timeout),
        log_directory_(spec.logs.directory),
        timer_(loop) {}

  /// Without `--hang-timeout`, it watches only the workers of `job.steps`.
  void start(bool is_live);
  void stop();

 private:
  struct Watch {
    std::uint64_t mark = 0;
    std::uint64_t written = 0;
    telemetry::WorkerPhase phase = telemetry::WorkerPhase::kSettingUp;
    Duration age{};
    Duration quiet{};
    Duration stopped{};
    std::optional<Duration> since_abort;
  };

  void poll();
  void observe(Worker& worker, Watch& watch);
  [[nodiscard]] Duration patience_for(telemetry::WorkerPhase phase) const;
  void check_all_quiet();
  void kill_hung(Worker& worker, const std::string& finding);

  std::list<Worker>& workers_;
  std::optional<Duration> limit_;
  std::string log_directory_;
  net::Timer timer_;
  bool is_live_ = false;
  std::map<pid_t, Watch> watches_;
  std::map<telemetry::WorkerPhase, Duration>
      longest_;  ///< By phase, the longest pause that ended by itself.
};

}  // namespace convoy::launch
