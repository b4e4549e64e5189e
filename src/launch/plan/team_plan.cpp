#include "launch/plan/team_plan.h"

#include <algorithm>

#include "base/text.h"

namespace convoy::launch {

std::vector<protocol::Assignment> plan_team(const JobSpec& spec, const membership::JobState* last,
                                            const membership::JobState& state, int node_rank) {
  std::map<std::string, int> counts;
  for (const membership::Member& member : state.roster) counts[member.id] = member.workers;
  const bool has_shrunk =
      last != nullptr && std::ranges::any_of(last->roster, [&](const membership::Member& member) {
        return counts[member.id] < member.workers;
      });
  const membership::Member& self = state.roster.at(node_rank);
  const membership::Member* host = nullptr;
  int size = 0;
  int first = 0;
  std::vector<int> workers_by_node;
  for (const membership::Member& member : state.roster) {
    if (host == nullptr && member.workers > 0) host = &member;
    if (&member == &self) first = size;
    size += member.workers;
    if (member.workers > 0) workers_by_node.push_back(member.workers);
  }
  std::vector<protocol::Assignment> places;
  places.reserve(self.workers);
  for (int index = 0; index < self.workers; ++index) {
    places.push_back(
        {.generation = state.generation,
         .rank = first + index,
         .size = size,
         .workers_by_node = workers_by_node,
         .has_lost_workers = has_shrunk,
         .has_absent_nodes = !state.is_ending && workers_by_node.size() < state.roster.size(),
         .name = concat(self.id, '-', self.ports.at(kTorchPort), '-', state.generation),
         .store_host = host->address,
         .store_port = host->ports.at(kTorchPort),
         .host = self.address,
         .port = self.ports.at(kFirstWorkerPort + index),
         .token = spec.store.token});
  }
  return places;
}

std::vector<WorkerPlan> plan_joiners(const JobSpec& spec, const membership::JobState& state,
                                     int node_rank) {
  membership::JobState full = state;
  for (membership::Member& member : full.roster) {
    member.workers = spec.workers;
    member.ports.resize(ports_needed(member.workers, member.servers));
  }
  std::vector<WorkerPlan> plans = plan_attempt(spec, full, node_rank).back();
  for (WorkerPlan& plan : plans) {
    plan.variables["CONVOY_JOINER"] = "1";
    for (const char* name : {"RANK", "PADDLE_TRAINER_ID", "MASTER_PORT"})
      plan.variables[name] = "0";
    for (const char* name : {"WORLD_SIZE", "PADDLE_TRAINERS_NUM"}) plan.variables[name] = "1";
    plan.variables["MASTER_ADDR"] = "127.0.0.1";
  }
  return plans;
}

}  // namespace convoy::launch
