#pragma once

#include "launch/supervise/supervisor.h"

namespace convoy::launch {

/// Runs the user's --health-check while no worker does.
class HealthCheck {
 public:
  HealthCheck(net::Loop& loop, Supervisor& supervisor, const JobSpec& spec)
      : supervisor_(supervisor), spec_(spec), deadline_(loop) {}

  /// Calls `done` with the health problem, or an empty text if there is none, once the check and
  /// all its descendants have ended.
  void run(std::function<void(const std::string&)> done);

 private:
  void conclude(std::string health_problem);

  Supervisor& supervisor_;
  const JobSpec& spec_;
  net::Timer deadline_;
  std::string health_problem_;
};

}  // namespace convoy::launch
