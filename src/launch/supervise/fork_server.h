#pragma once

#include "launch/process/worker.h"

namespace convoy::launch {

/// A Python process that has imported torch and the libraries of `--preload`, and never the user's
/// script. It keeps one forked child, the *spare*, which can become a worker at once.
class ForkServer {
 public:
  /// `model` is a worker's plan. `on_change` is called when a spare is ready, or when none will be.
  ForkServer(net::Loop& loop, Reaper& reaper, Logs& logs, const JobSpec& spec,
             const WorkerPlan& model, std::function<void()> on_change);

  /// Whether a worker of this plan can come from a fork server.
  static bool suits(const WorkerPlan& plan);

  /// Whether a spare is on its way, and so worth waiting for.
  [[nodiscard]] bool is_warming() const { return !spare_ && patience_.is_set(); }

  /// Makes the spare a worker. Nothing if there is none.
  std::optional<pid_t> start(const protocol::ProcessSpec& spec, const Fd& out, const Fd& err);

  void note_end(const ExitStatus& status);

 private:
  void on_message(Report& report);
  void order_spare();

  Reaper& reaper_;
  Logs& logs_;
  const JobSpec& spec_;
  std::function<void()> on_change_;
  net::Timer patience_;
  Fd orders_;
  Fd spare_;
  Worker process_;
};

}  // namespace convoy::launch
