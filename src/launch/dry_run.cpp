#include "launch/dry_run.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "launch/output/secrets.h"
#include "launch/plan/worker_plan.h"

namespace convoy::launch {

std::string describe_process(const WorkerPlan& plan) {
  std::vector<std::string> words;
  words.reserve(plan.command.size());
  for (const auto& word : plan.command) words.push_back(shell_quote(word));
  std::string text = concat(plan.label, ": ", join(words, " "), "\n  # log: ", plan.log_name, '\n');
  if (!plan.cpus.empty()) text += concat("  # CPUs: ", join(plan.cpus, ","), '\n');
  for (const auto& [name, value] : plan.variables)
    text += concat("  ", name, '=', shell_quote(value), '\n');
  return text;
}

std::string describe_processes(const JobSpec& spec) {
  const int rank = std::max(spec.wanted_rank, 0);
  const int nodes = std::max({spec.terms.nodes.min, spec.policy.expected_nodes, rank + 1});
  membership::JobState state{
      .terms = spec.terms, .max_restarts = spec.policy.max_restarts, .generation = 1};
  for (int node = 0; node < nodes; ++node) {
    membership::Member member{.id = "dryrun", .workers = spec.workers, .servers = spec.servers};
    member.address = node == rank && !spec.address.empty() ? spec.address : concat("node", node);
    member.ports.resize(ports_needed(spec.workers, spec.servers));
    std::iota(member.ports.begin(), member.ports.end(), 20000);
    state.roster.push_back(std::move(member));
  }
  std::string text =
      concat("# job ", spec.terms.job_id, ": ", spec.terms.mode, ", node rank ", rank, " of ",
             membership::to_string(spec.terms.nodes), ", ",
             counted(spec.policy.max_restarts, "restart"), ", logs in ", spec.logs.directory, '\n');
  for (const auto& endpoint : spec.store.endpoints)
    text += concat("# store: ", net::to_string(endpoint), '\n');
  text +=
      "# Processes also inherit the launcher's environment. Free ports and other nodes are "
      "examples.\n";
  for (const Stage& stage : plan_attempt(spec, state, rank)) {
    for (const WorkerPlan& plan : stage) text += describe_process(plan);
  }
  return Secrets(spec.environment, spec.store).hide(text);
}

}  // namespace convoy::launch
