#include "cli/doctor.h"

#include <unistd.h>

#include "cli/arguments.h"
#include "launch/options/describe.h"
#include "protocol/channel.h"
#include "report/text.h"

namespace convoy {
namespace {

using doctor::Finding;

constexpr Duration kTimeForAService = 10s;
constexpr std::size_t kFindingColumn = 24;

constexpr std::string_view kDoctorHelp = R"(Usage:
  convoy doctor [FLAGS]
      Checks what commonly breaks a first run: torch, devices, shared memory, descriptors, this
      node's address, the store, and the directories of logs and checkpoints. Give it the flags
      of your `convoy run`, on each node. It exits with 1 if a check has failed. --join-timeout
      says how long to wait for a service (10 s).

  convoy run [FLAGS] convoy doctor --collectives
      Checks and times the collectives, and a regrouping, on the job's own devices and network.
)";

/// The Python that `convoy run` would start a script with. Empty if there is none.
std::string python_of(const Environment& environment) {
  try {
    const std::vector<std::string> words{"--module", "any"};
    launch::JobSpec spec{.environment = environment};
    launch::describe_workers(launch::read_settings(words, {}), spec);
    return spec.command[0];
  } catch (const Error&) {
    return "";
  }
}

[[noreturn]] void become_collectives_check(const Environment& environment) {
  if (!environment.contains(protocol::kChannelVariable) && !environment.contains("WORLD_SIZE")) {
    fail_invalid(
        "--collectives needs a job's workers. Run it under the launcher, with your flags:\n"
        "    convoy run --nproc-per-node 2 convoy doctor --collectives");
  }
  const std::string python = python_of(environment);
  if (python.empty())
    fail_invalid("found no Python. Put it on the PATH, or name it in PYTHON_EXEC");
  ::execl(python.c_str(), python.c_str(), "-u", "-m", "convoy._doctor", nullptr);
  fail_errno("cannot run ", python);
}

/// Returns whether the check has failed.
bool tell(const std::string& name, const std::function<Finding()>& check) {
  Finding finding = doctor::failed("", "Mend that, and run the doctor again");
  try {
    finding = check();
  } catch (const Error& error) {
    finding.text = error.what();
  }
  static constexpr std::array kMarks{"ok      ", "warning ", "FAILED  "};
  std::string text = kMarks.at(static_cast<std::size_t>(finding.level)) + name;
  text.resize(kFindingColumn, ' ');
  text += finding.text + '\n';
  if (!finding.advice.empty())
    text += concat(std::string(kFindingColumn, ' '), finding.advice, '\n');
  print(report::printable(text));
  return finding.level == Finding::Level::kFailed;
}

}  // namespace

int run_doctor(std::span<const std::string> words) {
  const Environment environment = current_environment();
  std::vector<std::string> rest(words.begin(), words.end());
  const bool of_collectives = std::erase(rest, "--collectives") > 0;
  launch::Settings settings = launch::read_settings(rest, environment);
  if (settings.is_on("help")) return print(kDoctorHelp);
  if (of_collectives && !rest.empty())
    fail_invalid("--collectives takes no flags. Give them to the `convoy run` before it");
  if (of_collectives) become_collectives_check(environment);

  if (settings.positional.empty())
    settings.positional = {"/proc/self/exe"};  // Any program will do.
  const launch::JobSpec spec = launch::describe_job(settings, environment);
  const launch::Setting* limit = settings.find("join-timeout");
  const Duration timeout = limit != nullptr ? limit->seconds() : kTimeForAService;
  const doctor::Facts facts = doctor::ask_python(python_of(environment), environment);
  const std::vector<std::pair<std::string, std::function<Finding()>>> checks{
      {"torch", [&] { return doctor::check_torch(facts); }},
      {"devices", [&] { return doctor::check_devices(spec, facts); }},
      {"shared memory", doctor::check_shared_memory},
      {"descriptors", [&] { return doctor::check_descriptors(spec); }},
      {"logs", [&] { return doctor::check_logs(spec); }},
      {"address", [&] { return doctor::check_address(spec); }},
      {"store", [&] { return doctor::check_store(spec, timeout); }},
      {"checkpoints", [&] { return doctor::check_checkpoints(spec, timeout); }}};
  bool has_failed = false;
  for (const auto& [name, check] : checks) has_failed |= tell(name, check);
  return has_failed ? 1 : 0;
}

}  // namespace convoy
