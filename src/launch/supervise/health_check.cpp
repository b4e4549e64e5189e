#include "launch/supervise/health_check.h"

#include <csignal>

#include "base/text.h"

namespace convoy::launch {

namespace event = membership::event;

void HealthCheck::run(std::function<void(const std::string&)> done) {
  deadline_.after(spec_.health_timeout, [this] {
    conclude("its health check did not end within " + seconds_text(spec_.health_timeout));
  });
  supervisor_.start(
      {{plan_shell_command(Role::kHealthCheck, spec_.health_check)}}, {}, "this node",
      [this, done = std::move(done)](const membership::Event& outcome) {
        if (std::holds_alternative<event::WorkersStopped>(outcome)) return done(health_problem_);
        const auto* failed = std::get_if<event::WorkersFailed>(&outcome);
        if (failed == nullptr) return conclude("");
        const std::string& output = failed->failure.evidence;
        conclude(concat("its health check ended with code ", failed->failure.exit_code,
                        output.empty() ? "" : ": ", output.substr(output.rfind('\n') + 1)));
      });
}

void HealthCheck::conclude(std::string health_problem) {
  deadline_.cancel();
  health_problem_ = std::move(health_problem);
  supervisor_.stop(SIGKILL, 0s);
}

}  // namespace convoy::launch
