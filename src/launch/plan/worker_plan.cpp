#include "launch/plan/worker_plan.h"

#include <algorithm>

#include "base/system.h"
#include "base/text.h"
#include "launch/machine/cpus.h"

namespace convoy::launch {
namespace {

using membership::Member;

constexpr int kPaddleVariableLimit = 48000;

/// All processes of one role.
struct RoleEndpoints {
  std::vector<std::string> endpoints;  ///< By rank.
  std::vector<net::Endpoint> places;
  std::vector<int> own;  ///< The ranks on this node.
};

class Planner {
 public:
  Planner(const JobSpec& spec, const membership::JobState& state, int node_rank)
      : spec_(spec),
        state_(state),
        node_rank_(node_rank),
        self_(state.roster.at(node_rank)),
        workers_(endpoints_of_role(spec.fixed_workers, Role::kWorker)),
        servers_(endpoints_of_role(spec.fixed_servers, Role::kServer)) {}

  [[nodiscard]] Stage main_stage() const {
    Stage stage;
    for (int i = 0; i < std::ssize(servers_.own); ++i) stage.push_back(server(i));
    for (int i = 0; i < std::ssize(workers_.own); ++i) stage.push_back(worker(i));
    share_out_cpus(stage);
    for (WorkerPlan& plan : stage) move_overflow(plan);
    return stage;
  }

  [[nodiscard]] WorkerPlan tuner() const {
    const std::string endpoint = concat("127.0.0.1:", self_.ports.at(kFirstWorkerPort));
    WorkerPlan plan = common(Role::kTuner, 0, "tuner", "tuner.log");
    plan.variables.insert({{"PADDLE_AUTO_PARALLEL_CONFIG", spec_.auto_parallel_config},
                           {"PADDLE_AUTO_PARALLEL_STAGE", "tuner"},
                           {"PADDLE_TRAINERS_NUM", "1"},
                           {"PADDLE_TRAINER_ID", "0"},
                           {"PADDLE_TRAINER_ENDPOINTS", endpoint},
                           {"PADDLE_CURRENT_ENDPOINT", endpoint},
                           {"FLAGS_selected_gpus", "0"},
                           {"PADDLE_GLOBAL_SIZE", concat(workers_.places.size())},
                           {"PADDLE_LOCAL_SIZE", concat(self_.workers)}});
    return plan;
  }

 private:
  [[nodiscard]] RoleEndpoints endpoints_of_role(const FixedEndpoints& fixed, Role role) const {
    RoleEndpoints endpoints_of_role{.places = fixed.all, .own = fixed.own};
    for (const Member& member : state_.roster) {
      const bool is_worker = role == Role::kWorker;
      for (int i = 0; fixed.all.empty() && i < (is_worker ? member.workers : member.servers); ++i) {
        if (&member == &self_)
          endpoints_of_role.own.push_back(static_cast<int>(endpoints_of_role.places.size()));
        const int offered =
            member.ports.at(kFirstWorkerPort + i + (is_worker ? 0 : member.workers));
        endpoints_of_role.places.push_back({member.address, is_worker && spec_.first_worker_port
                                                                ? *spec_.first_worker_port + i
                                                                : offered});
      }
    }
    for (const auto& place : endpoints_of_role.places)
      endpoints_of_role.endpoints.push_back(net::to_string(place));
    return endpoints_of_role;
  }

  [[nodiscard]] WorkerPlan common(Role role, int index, std::string label, std::string log) const {
    WorkerPlan plan{role, index, std::move(label), std::move(log), spec_.command, spec_.extra};
    for (auto& word : plan.command) word = replace_all(word, "${local_rank}", concat(index));
    plan.variables.insert({{"CONVOY_JOB_ID", state_.terms.job_id},
                           {"CONVOY_RUN_ID", state_.run},
                           {"CONVOY_GENERATION", concat(state_.generation)},
                           {"CONVOY_NODE_RANK", concat(node_rank_)},
                           {"CONVOY_NNODES", concat(state_.roster.size())},
                           {"CONVOY_RESTART_COUNT", concat(state_.restarts)},
                           {"PADDLE_LOG_DIR", spec_.logs.directory}});
    // Paddle's launcher sets this. On Kubernetes the manifest usually has, to the real pod's name.
    if (!lookup(spec_.environment, "POD_NAME")) plan.variables["POD_NAME"] = self_.id;
    // Gloo would go by the host name, which often resolves to an address that peers cannot reach.
    if (state_.roster.size() > 1 && !spec_.environment.contains("GLOO_SOCKET_IFNAME")) {
      if (const auto interface = net::interface_of(self_.address)) {
        plan.variables["GLOO_SOCKET_IFNAME"] = *interface;
      }
    }
    return plan;
  }

  [[nodiscard]] WorkerPlan server(int index) const {
    const int rank = servers_.own[index];
    WorkerPlan plan =
        common(Role::kServer, index, concat("server ", rank), concat("serverlog.", index));
    add_parameter_server(plan, "PSERVER", servers_.places[rank]);
    return plan;
  }

  [[nodiscard]] WorkerPlan worker(int index) const {
    const int rank = workers_.own[index];
    WorkerPlan plan =
        common(Role::kWorker, index, concat("rank ", rank), concat("workerlog.", index));
    plan.variables.insert({{"CONVOY_RANK", concat(rank)},
                           {"CONVOY_LOCAL_RANK", concat(index)},
                           {"CONVOY_WORLD_SIZE", concat(workers_.places.size())},
                           {"PADDLE_TRAINER_ID", concat(rank)}});
    if (spec_.hang_timeout) {
      plan.variables["CONVOY_HANG_TIMEOUT"] =
          std::to_string(std::chrono::duration<double>(*spec_.hang_timeout).count());
    }
    add_torchrun(plan, rank);
    if (spec_.parameter_server) {
      add_parameter_server(plan, "TRAINER", workers_.places[rank]);
      const bool may_restart = spec_.policy.restarts_are_default || state_.max_restarts > 0;
      plan.variables["CONVOY_REPLAY_LIMIT_MB"] = concat(may_restart ? spec_.replay_limit_mb : 0);
    } else {
      add_paddle_collective(plan, rank);
    }
    add_device(plan);
    return plan;
  }

  /// The node of worker 0, which hosts the workers' own stores.
  [[nodiscard]] const Member& first_node() const {
    const auto found = std::ranges::find_if(state_.roster, [&](const Member& member) {
      return member.workers > 0 && member.address == workers_.places[0].host;
    });
    return found == state_.roster.end() ? self_ : *found;
  }

  void add_torchrun(WorkerPlan& plan, int rank) const {
    const std::string size = concat(workers_.places.size());
    const Member& first = first_node();
    plan.variables.insert(
        {{"RANK", concat(rank)},
         {"LOCAL_RANK", spec_.virtual_local_rank ? "0" : concat(plan.local_index)},
         {"WORLD_SIZE", size},
         {"LOCAL_WORLD_SIZE", concat(workers_.own.size())},
         {"GROUP_RANK", concat(node_rank_)},
         {"GROUP_WORLD_SIZE", concat(state_.roster.size())},
         {"ROLE_NAME", spec_.role},
         {"ROLE_RANK", concat(rank)},
         {"ROLE_WORLD_SIZE", size},
         {"MASTER_ADDR", first.address},
         {"MASTER_PORT", concat(spec_.master_port.value_or(first.ports.at(kTorchPort)))},
         {"TORCHELASTIC_RUN_ID", state_.terms.job_id},
         {"TORCHELASTIC_RESTART_COUNT", concat(state_.restarts)},
         {"TORCHELASTIC_MAX_RESTARTS", concat(state_.max_restarts)},
         {"TORCHELASTIC_USE_AGENT_STORE", "False"},
         {"TORCHELASTIC_SIGNALS_TO_HANDLE", signal_list()},
         {"TORCHELASTIC_ERROR_FILE",
          concat(spec_.logs.directory, "/convoy/error.", state_.generation, '.', rank, ".json")},
         {"TORCH_NCCL_ASYNC_ERROR_HANDLING",
          lookup(spec_.environment, "TORCH_NCCL_ASYNC_ERROR_HANDLING").value_or("1")}});
  }

  [[nodiscard]] std::string signal_list() const {
    std::vector<std::string> names;
    std::ranges::transform(spec_.stop_signals, std::back_inserter(names), signal_name);
    return join(names, ",");
  }

  void add_paddle_collective(WorkerPlan& plan, int rank) const {
    const Member& first = first_node();
    const std::string size = concat(workers_.places.size());
    const std::string endpoints = join(workers_.endpoints, ",");
    std::vector<std::string> nodes;
    std::ranges::transform(state_.roster, std::back_inserter(nodes), &Member::address);
    plan.variables.insert(
        {{"PADDLE_MASTER", spec_.first_worker_port
                               ? workers_.endpoints[0]
                               : net::to_string({first.address, first.ports.at(kPaddlePort)})},
         {"COLLECTIVE_MASTER_IP", first.address},
         {"PADDLE_GLOBAL_RANK", concat(rank)},
         {"PADDLE_GLOBAL_SIZE", size},
         {"PADDLE_TRAINERS_NUM", size},
         {"PADDLE_LOCAL_RANK", concat(plan.local_index)},
         {"PADDLE_RANK_IN_NODE", concat(plan.local_index)},
         {"PADDLE_LOCAL_SIZE", concat(self_.workers)},
         {"PADDLE_NNODES", concat(state_.roster.size())},
         {"PADDLE_CURRENT_ENDPOINT", workers_.endpoints[rank]},
         {"PADDLE_TRAINER_ENDPOINTS", endpoints},
         {"DISTRIBUTED_TRAINER_ENDPOINTS", endpoints},
         {"PADDLE_TRAINERS", join(nodes, ",")}});
    if (spec_.auto_parallel_config.empty()) return;
    plan.variables.insert({{"PADDLE_AUTO_PARALLEL_CONFIG", spec_.auto_parallel_config},
                           {"PADDLE_AUTO_PARALLEL_STAGE", "run"}});
  }

  void add_parameter_server(WorkerPlan& plan, const char* role, const net::Endpoint& own) const {
    const auto has_servers = [](const Member& member) { return member.servers > 0; };
    const auto server_node = std::ranges::find_if(state_.roster, has_servers);
    const Member& host = server_node == state_.roster.end() ? state_.roster[0] : *server_node;
    const net::Endpoint gloo{servers_.places.empty() ? host.address : servers_.places[0].host,
                             spec_.gloo_port.value_or(host.ports.at(kPaddlePort))};
    plan.variables.insert({{"PADDLE_PSERVERS_IP_PORT_LIST", join(servers_.endpoints, ",")},
                           {"PADDLE_TRAINER_ENDPOINTS", join(workers_.endpoints, ",")},
                           {"PADDLE_TRAINERS_NUM", concat(workers_.places.size())},
                           {"PADDLE_NNODES", concat(state_.roster.size())},
                           {"POD_IP", own.host},
                           {"PADDLE_PORT", concat(own.port)},
                           {"PADDLE_ROLE", role},
                           {"TRAINING_ROLE", role},
                           {"PADDLE_GLOO_RENDEZVOUS", "3"},
                           {"PADDLE_GLOO_FS_PATH", concat(spec_.logs.directory, "/convoy/gloo")},
                           {"PADDLE_GLOO_HTTP_ENDPOINT", net::to_string(gloo)}});
    if (!spec_.store.token.empty()) plan.variables["CONVOY_TOKEN"] = spec_.store.token;
  }

  [[nodiscard]] int device_of(const WorkerPlan& plan) const {
    const std::vector<int>& selected = spec_.selected_devices;
    if (plan.role != Role::kWorker || selected.empty()) return -1;
    return selected[plan.local_index % selected.size()];
  }

  void add_device(WorkerPlan& plan) const {
    Environment& variables = plan.variables;
    const Devices& devices = spec_.devices;
    const int device = device_of(plan);
    // Paddle drives no Intel GPUs; its "xpu" is Kunlun's.
    if (device < 0 || devices.kind == "intel") {
      if (!spec_.parameter_server) variables["PADDLE_DISTRI_BACKEND"] = "gloo";
    } else {
      const bool is_gpu = devices.kind == "cuda" || devices.kind == "rocm";
      const std::string positions =
          workers_.own.size() == 1 ? join(spec_.selected_devices, ",") : concat(device);
      variables[concat("FLAGS_selected_", is_gpu ? "gpu" : devices.kind, 's')] =
          spec_.virtual_local_rank ? "0" : positions;
      if (!is_gpu && devices.kind != "xpu") variables["PADDLE_DISTRI_BACKEND"] = "xccl";
    }
    if (!spec_.paddle_backend.empty()) variables["PADDLE_DISTRI_BACKEND"] = spec_.paddle_backend;
    if (device >= 0)
      variables["CONVOY_DEVICE_INDEX"] = concat(spec_.virtual_local_rank ? 0 : device);
    if (spec_.virtual_local_rank) {
      variables[device < 0 ? "CUDA_VISIBLE_DEVICES" : devices.variable] =
          device < 0 ? concat(plan.local_index) : devices.labels[device];
    }
    if (spec_.legacy_variables) add_legacy_device_lists(plan);
  }

  /// Like Paddle's older launcher, this takes all nodes to have the same devices.
  void add_legacy_device_lists(WorkerPlan& plan) const {
    const auto id = [&](int index) {
      const int device = device_of({.local_index = index});
      return device < 0 ? index : device;
    };
    std::vector<int> all;
    for (const Member& member : state_.roster) {
      for (int i = 0; i < member.workers; ++i) all.push_back(id(i));
    }
    plan.variables["PADDLE_LOCAL_DEVICE_IDS"] = concat(id(plan.local_index));
    plan.variables["PADDLE_WORLD_DEVICE_IDS"] = join(all, ",");
  }

  void share_out_cpus(Stage& stage) const {
    const std::vector<Cpu> cpus = read_cpus(allowed_cpus());
    std::vector<int> homes;
    for (const WorkerPlan& plan : stage) {
      homes.push_back(device_of(plan) < 0 ? -1 : spec_.devices.numa_nodes[device_of(plan)]);
    }
    auto bindings = bind_to_numa(cpus, homes, spec_.numa);
    const int threads = threads_for_each(cpus, usable_cpu_count(), static_cast<int>(stage.size()));
    for (std::size_t i = 0; i < stage.size(); ++i) {
      stage[i].cpus = std::move(bindings[i]);
      if (lookup(spec_.environment, "OMP_NUM_THREADS")) continue;
      const auto bound = static_cast<int>(stage[i].cpus.size());
      stage[i].variables["OMP_NUM_THREADS"] =
          concat(bound > 0 ? std::min(bound, threads) : threads);
    }
  }

  void move_overflow(WorkerPlan& plan) const {
    const int limit =
        lookup_integer(spec_.environment, "PADDLE_ENV_LIMIT_LEN").value_or(kPaddleVariableLimit);
    for (const char* name :
         {"PADDLE_TRAINER_ENDPOINTS", "DISTRIBUTED_TRAINER_ENDPOINTS", "PADDLE_TRAINERS"}) {
      const auto entry = plan.variables.find(name);
      if (entry != plan.variables.end() && std::ssize(entry->second) >= limit) {
        plan.overflow.insert(plan.variables.extract(entry));
      }
    }
    if (plan.overflow.empty()) return;
    plan.variables["PADDLE_BACKUP_ENV_PATH"] =
        concat(spec_.logs.directory, "/convoy/backup_env.", self_.id, '.', plan.log_name, ".json");
  }

  const JobSpec& spec_;
  const membership::JobState& state_;
  int node_rank_;
  const Member& self_;
  RoleEndpoints workers_;
  RoleEndpoints servers_;
};

}  // namespace

std::size_t ports_needed(int workers, int servers) { return kFirstWorkerPort + workers + servers; }

std::vector<Stage> plan_attempt(const JobSpec& spec, const membership::JobState& state,
                                int node_rank) {
  const Planner planner(spec, state, node_rank);
  std::vector<Stage> stages;
  if (!spec.pre_hook.empty()) stages.push_back({plan_shell_command(Role::kPreHook, spec.pre_hook)});
  if (spec.tuner != Tuner::kNone) stages.push_back({planner.tuner()});
  if (spec.tuner != Tuner::kOnly) stages.push_back(planner.main_stage());
  return stages;
}

WorkerPlan plan_shell_command(Role role, const std::string& command) {
  const std::string name = role == Role::kPreHook ? "pre-hook" : "health-check";
  return {.role = role,
          .label = name,
          .log_name = concat("convoy/", name, ".log"),
          .command = {"/bin/sh", "-c", command}};
}

}  // namespace convoy::launch
