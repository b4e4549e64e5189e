#include "cli/job_commands.h"

#include <set>

#include "cli/status_view.h"
#include "launch/cluster/status.h"
#include "launch/options/describe.h"
#include "launch/options/empty_values.h"

namespace convoy {
namespace {

using launch::Setting;
using membership::Command;

constexpr Duration kDefaultTimeout = 10s;

constexpr std::string_view kHelp = R"(Usage:
  convoy status [--json]    the nodes, their ranks, the generation and the last change
  convoy status --watch     that and the progress, kept up to date until the job ends
  convoy scale MIN:MAX      set the node count; nodes beyond MAX become spares
  convoy drain NODE         take a node out, by its id, rank, host name or address
  convoy stop               stop the workers on all nodes, which then exit with 0

Each takes the job's --master and --job-id, and its --token-file or --etcd-* flags, or the
--config file that holds them. --join-timeout says how long to wait for an answer (10 s).
The progress comes from the events in --log-dir (log), and needs no --master.
)";

/// A flag of `convoy run` that says nothing about finding the job is a mistake here.
void refuse_other_flags(const std::string& command, const launch::Settings& settings) {
  static const std::set<std::string> kKnown{"job-id", "token-file", "elastic-server",
                                            "join-timeout", "config"};
  for (const launch::Flag& flag : launch::all_flags()) {
    const std::string name = flag.name();
    const Setting* setting = settings.find(name);
    if (setting == nullptr || setting->source != Setting::Source::kCommandLine ||
        kKnown.contains(name))
      continue;
    if (command == "status" && name == "log-dir") continue;
    if (name.starts_with("master") || name.starts_with("rdzv-") || name.starts_with("etcd-"))
      continue;
    fail_invalid("convoy ", command, " has no flag ", setting->origin, ". See `convoy ", command,
                 " --help`");
  }
}

}  // namespace

std::string run_job_command(const std::string& command, std::span<const std::string> words) {
  std::vector<std::string> rest(words.begin(), words.end());
  const bool as_json = command == "status" && std::erase(rest, "--json") > 0;
  const bool watches = command == "status" && std::erase(rest, "--watch") > 0;
  if (as_json && watches) fail_invalid("give --json or --watch, not both");
  launch::JobSpec spec{.environment = current_environment()};
  const launch::Settings settings =
      launch::read_settings(rest, spec.environment, launch::FlagsStand::kAnywhere);
  if (settings.is_on("help")) return std::string(kHelp);
  refuse_other_flags(command, settings);
  // With the default id, the command could change another job than the user meant.
  if (command != "status") launch::refuse_empty(settings, {"job-id", "config"});
  const bool takes_argument = command == "scale" || command == "drain";
  if (settings.positional.size() != (takes_argument ? 1 : 0)) {
    fail_invalid("convoy ", command, takes_argument ? " takes one argument" : " takes no argument",
                 "\n\n", kHelp);
  }
  Command order;
  if (command == "scale") {
    order = {.kind = Command::Kind::kScale,
             .nodes = launch::read_node_range({settings.positional[0], "the node count"})};
  }
  launch::describe_store(settings, spec);
  const Setting* limit = settings.find("join-timeout");
  const Duration timeout = limit != nullptr ? limit->seconds() : kDefaultTimeout;
  if (command == "status" && !as_json) {
    StatusView view({spec.store, settings.text("job-id"), timeout, settings.text("log-dir")});
    if (watches) view.watch();
    return watches ? "" : view.frame();
  }
  if (spec.store.endpoints.empty()) {
    fail_invalid("convoy ", command, " needs the job's --master",
                 as_json ? ". For the progress as JSON there is `convoy report --json`" : "");
  }
  launch::Control control(spec.store, settings.text("job-id"), timeout);
  if (as_json) return status_json(control.view());
  if (command == "drain")
    order = {.kind = Command::Kind::kDrain, .node_id = control.find_node(settings.positional[0])};
  control.send(order);
  if (command == "scale") return concat("the node count is now ", to_string(order.nodes), '\n');
  return command == "drain" ? concat("node ", order.node_id, " is being drained\n")
                            : "the job is being stopped\n";
}

}  // namespace convoy
