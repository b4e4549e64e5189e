#include "launch/record/event_hook.h"

#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/system.h"
#include "fs/command.h"

namespace convoy::launch {
namespace {

constexpr std::size_t kMostRuns = 16;
constexpr Duration kBetweenLooks = 200ms;
constexpr Duration kTimeToDie = 5s;

/// The deadline is a process in the command's own group, so it holds even if the launcher is
/// killed. `cat` makes the input a pipe, which a script can also open as /dev/stdin.
constexpr const char* kShellScript =
    R"((sleep "$2" && kill -9 0) </dev/null & cat | /bin/sh -c "$1")";

/// Returns what went wrong, or an empty text.
std::string run_once(const JobSpec& spec, const std::string& input) {
  const TimePoint start = Clock::now();
  const double seconds = std::chrono::duration<double>(spec.event_timeout).count();
  fs::MemorySource source(input);
  try {
    const fs::Ending ending =
        fs::run_command({.arguments = {"/bin/sh", "-c", kShellScript, "sh", spec.event_command,
                                       std::to_string(seconds)},
                         .environment = spec.environment,
                         .input = &source},
                        spec.event_timeout + kTimeToDie);
    if (ending.wait_status == 0) return "";
    if (Clock::now() - start >= spec.event_timeout)
      return "was killed after " + seconds_text(spec.event_timeout);
    return describe_exit(ending.wait_status) + fs::last_error_line(ending.errors);
  } catch (const std::exception& error) {
    return concat("failed: ", error.what());
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): run_once throws nothing.
EventHook::~EventHook() { report_ended(spec_.event_timeout + 2 * kTimeToDie); }

void EventHook::run(const std::string& event, const std::string& text,
                    const std::map<std::string, telemetry::Note::Field>& fields) {
  if (!is_on()) return;
  if (runs_.size() >= kMostRuns && event != "end") {
    return logs_.say(LogLevel::kWarning, concat("warning: --on-event is not run for '", event,
                                                "', since ", kMostRuns, " runs have not ended"));
  }
  nlohmann::ordered_json json{
      {"version", 1},
      {"event", event},
      {"text", logs_.secrets().hide(concat("job ", spec_.terms.job_id, ": ", text))},
      {"time", static_cast<double>(wall_microseconds()) / 1e6},
      {"job_id", spec_.terms.job_id},
      {"node", node_id_},
      {"host", host_name()},
      {"log_dir", spec_.logs.directory}};
  for (const auto& [name, field] : fields) {
    if (const auto* number = std::get_if<double>(&field)) {
      json[name] = *number == std::trunc(*number) ? nlohmann::ordered_json(std::llround(*number))
                                                  : nlohmann::ordered_json(*number);
    } else {
      json[name] = logs_.secrets().hide(std::get<std::string>(field));
    }
  }
  const std::string input = json_text(json);
  runs_.push_back(std::async(std::launch::async, [this, event, input] {
    const std::string problem = run_once(spec_, input + '\n');
    return problem.empty() ? "" : concat("warning: --on-event for '", event, "' ", problem);
  }));
  report_ended(0s);
}

void EventHook::report_ended(Duration patience) {
  runs_.remove_if([&](std::future<std::string>& run) {
    if (run.wait_for(patience) != std::future_status::ready) return false;
    if (const std::string problem = run.get(); !problem.empty())
      logs_.say(LogLevel::kWarning, problem);
    return true;
  });
  if (!runs_.empty()) timer_.after(kBetweenLooks, [this] { report_ended(0s); });
}

}  // namespace convoy::launch
