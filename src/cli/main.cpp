#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/fd.h"
#include "cli/arguments.h"
#include "cli/checkpoint_commands.h"
#include "cli/doctor.h"
#include "cli/job_commands.h"
#include "cli/report_command.h"
#include "cli/serve_command.h"
#include "launch/dry_run.h"
#include "launch/launcher.h"
#include "launch/options/describe.h"
#include "launch/options/help.h"
#include "launch/ssh/driver.h"
#include "launch/ssh/remote_node.h"

namespace convoy {
namespace {

constexpr int kUsageError = 2;

constexpr std::string_view kUsage = R"(Convoy keeps distributed training running.

Usage:
  convoy run [FLAGS] SCRIPT [ARGUMENTS...]    start this node's workers
  convoy run --hosts A,B SCRIPT               start the whole job over ssh
  convoy status [--watch | --json]            show a running job
  convoy stacks                               show where each of its ranks is
  convoy save                                 have it save a checkpoint now
  convoy scale MIN:MAX                        change its node count
  convoy drain NODE                           take a node out of it
  convoy stop                                 save, and end it
  convoy report LOG_DIR...                    write a page on how a job went
  convoy doctor [FLAGS]                       check this machine before a first run
  convoy checkpoint list|show|verify|prune|pin|unpin|export|import ...
  convoy serve [--listen HOST:PORT]           be a parameter server
  convoy COMMAND --help
  convoy --version
)";

const std::vector<std::string> kCommands{"run",  "status",     "scale", "drain",  "stop",  "stacks",
                                         "save", "checkpoint", "serve", "report", "doctor"};

int run(std::span<const std::string> words) {
  const Environment environment = current_environment();
  const launch::Settings settings = launch::read_settings(words, environment);
  if (settings.is_on("help") || settings.is_on("help-all")) {
    return print(launch::help_text(settings.is_on("help-all")));
  }
  if (const auto* shell = settings.find("print-completion"))
    return print(launch::completion_script(*shell, kCommands));

  if (const auto job = launch::ssh::describe_ssh_job(settings, environment)) {
    if (!job->spec.dry_run) return launch::ssh::drive_job(*job);
    for (const auto& note : job->spec.notes) complain(note);
    return print(launch::ssh::describe_connections(*job));
  }
  const launch::JobSpec spec = launch::describe_job(settings, environment);
  if (!spec.dry_run) return launch::run_job(spec).exit_code;
  for (const auto& note : spec.notes) complain(note);
  return print(launch::describe_processes(spec));
}

int dispatch(std::span<const std::string> words) {
  if (words.empty()) {
    write_all(STDERR_FILENO, kUsage);
    return kUsageError;
  }
  const std::string& command = words[0];
  if (command == "--help" || command == "-h" || command == "help") return print(kUsage);
  if (command == "--version") return print("convoy " CONVOY_VERSION "\n");
  if (command == "run") return run(words.subspan(1));
  if (command == "ssh-node") return launch::ssh::run_remote_node(words.subspan(1));
  if (command == "checkpoint") return run_checkpoint_command(words.subspan(1));
  if (command == "serve") return run_serve_command(words.subspan(1));
  if (command == "report") return run_report_command(words.subspan(1));
  if (command == "doctor") return run_doctor(words.subspan(1));
  if (std::ranges::count(kCommands, command) != 0)
    return print(run_job_command(command, words.subspan(1)));
  fail_invalid("there is no command '", command, "'. Did you mean `convoy ",
               closest(command, kCommands).value_or("run " + command), "`?");
}

/// With a standard descriptor closed, the next file opened would take its place.
void open_standard_descriptors() {
  Fd filler;
  do {
    filler.release();
    filler = Fd(::open("/dev/null", O_RDWR));
  } while (filler && filler.get() <= STDERR_FILENO);
}

}  // namespace
}  // namespace convoy

int main(int argc, char** argv) try {
  convoy::open_standard_descriptors();
  return convoy::dispatch(std::vector<std::string>(argv + 1, argv + argc));
} catch (const convoy::Error& error) {
  convoy::complain(error.what());
  return error.kind() == convoy::ErrorKind::kInvalidArgument ? convoy::kUsageError : 1;
} catch (const std::exception& error) {
  convoy::complain(error.what());
  return 1;
}
