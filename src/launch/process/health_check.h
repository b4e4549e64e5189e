#pragma once

#include "launch/process/supervisor.h"

namespace convoy::launch {

/// Runs the user's --health-check while no worker does.
class HealthCheck {
 public:
  HealthCheck(net::Loop& loop, Supervisor& supervisor, const JobSpec& spec)
      : supervisor_(supervisor), spec_(spec), deadline_(loop) {}

  /// `done` gets the ailment, or an empty text, once the check and all its descendants have ended.
  void run(std::function<void(const std::string&)> done);

 private:
  void conclude(std::string ailment);

  Supervisor& supervisor_;
  const JobSpec& spec_;
  net::Timer deadline_;
  std::string ailment_;
};

}  // namespace convoy::launch
