#include "launch/options/hosts.h"

#include <unistd.h>

#include <algorithm>

#include "base/system.h"
#include "launch/options/node_list.h"
#include "protocol/channel.h"

namespace convoy::launch {
namespace {

constexpr int kPaddleStartPort = 6070;
constexpr int kPaddleGlooPort = 6767;
constexpr int kPaddleMasterPort = 6768;

/// Whether `host` is this node: the one given by --host, or else any name or address of the
/// machine.
bool is_this_node(const std::string& host, const std::string& own_address) {
  if (host == own_address) return true;
  const std::vector<std::string> own =
      own_address.empty() ? std::vector<std::string>() : net::resolve(own_address);
  return std::ranges::any_of(net::resolve(host), [&](const std::string& address) {
    return own_address.empty() ? net::is_own_address(address)
                               : std::ranges::count(own, address) != 0;
  });
}

std::vector<int> own_indices(const std::vector<std::string>& hosts,
                             const std::string& own_address) {
  std::vector<int> indices;
  for (int i = 0; i < std::ssize(hosts); ++i) {
    if (is_this_node(hosts[i], own_address)) indices.push_back(i);
  }
  return indices;
}

void add_hosts(const std::vector<net::Endpoint>& endpoints, std::vector<std::string>& hosts) {
  for (const auto& endpoint : endpoints) {
    if (std::ranges::count(hosts, endpoint.host) == 0) hosts.push_back(endpoint.host);
    if (hosts.size() > kMaxNodes) fail_invalid("the endpoints name over ", kMaxNodes, " nodes");
  }
}

std::vector<net::Endpoint> read_endpoints(const Setting* setting, std::optional<int> default_port) {
  std::vector<net::Endpoint> endpoints;
  if (setting == nullptr) return endpoints;
  for (const auto& item : split(setting->text, ',')) {
    endpoints.push_back(setting->with(item).endpoint(default_port));
  }
  return endpoints;
}

void refuse_mixed_loopback(const std::vector<std::string>& hosts, const std::string& origin) {
  const auto loopbacks = std::ranges::count_if(hosts, net::is_loopback);
  if (loopbacks != 0 && loopbacks != std::ssize(hosts)) {
    fail_invalid(origin, " mixes a loopback address with other nodes, which could not reach it");
  }
}

/// Whether this launcher was typed into the shell of `srun --pty`. That shell is a task of a step
/// too, but the step's other tasks start no launcher.
///
/// SLURM_PTY_PORT alone does not tell, since every srun that is started from the shell inherits it.
/// But only the shell's step has a terminal, and the shell gives each command a new process group.
bool is_typed_into_slurm_shell(const Environment& environment) {
  constexpr std::size_t kTerminalField = 4;
  const auto task = lookup_integer(environment, "SLURM_TASK_PID");
  const std::vector<std::string> own = process_stat(::getpid());
  const bool has_terminal = own.size() > kTerminalField && own[kTerminalField] != "0";
  return environment.contains("SLURM_PTY_PORT") && has_terminal && task &&
         ::getpgid(*task) != ::getpgrp();
}

}  // namespace

std::optional<KnownNodes> nodes_from_slurm(JobSpec& spec) {
  const Environment& environment = spec.environment;
  const auto list = lookup(environment, "SLURM_STEP_NODELIST");
  const auto tasks = lookup_integer(environment, "SLURM_STEP_NUM_TASKS");
  if (!list || !tasks || environment.contains(protocol::kChannelVariable)) return std::nullopt;
  if (is_typed_into_slurm_shell(environment)) {
    if (*tasks > 1 && spec.terms.nodes.max == 1) {
      spec.notes.emplace_back(
          "in Slurm's interactive shell this is a job of one node. To use all nodes, start it with "
          "`srun --overlap convoy run ...`");
    }
    return std::nullopt;
  }
  const std::int64_t job = lookup_integer(environment, "SLURM_JOB_ID").value_or(0);
  const std::int64_t step =
      parse_integer(lookup(environment, "SLURM_STEP_ID").value_or("0")).value_or(0);
  const auto hosts = Setting{*list, "SLURM_STEP_NODELIST"}.parsed(expand_node_list);
  // Jobs and steps that share a node need ports of their own, on which all their tasks agree.
  const auto port = static_cast<int>(10000 + std::abs(job * 31 + step % 5000) % 5000);
  return KnownNodes{*tasks,
                    lookup_integer(environment, "SLURM_PROCID").value_or(-1),
                    {hosts[0], port},
                    concat("slurm-", job)};
}

std::optional<KnownNodes> nodes_from_paddle_cloud(const JobSpec& spec) {
  if (spec.environment.contains(protocol::kChannelVariable)) return std::nullopt;
  for (const char* name :
       {"DISTRIBUTED_TRAINER_ENDPOINTS", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_TRAINERS"}) {
    const auto text = lookup(spec.environment, name);
    if (!text) continue;
    const Setting setting{*text, name};
    const auto endpoints = read_endpoints(&setting, kPaddleMasterPort);
    if (endpoints.empty()) continue;
    std::vector<std::string> hosts;
    add_hosts(endpoints, hosts);
    return KnownNodes{static_cast<int>(hosts.size()),
                      lookup_integer(spec.environment, "PADDLE_TRAINER_ID").value_or(-1),
                      endpoints[0]};
  }
  return std::nullopt;
}

KnownNodes nodes_from_ips(const Setting& ips, const Settings& settings, JobSpec& spec) {
  const std::vector<std::string> hosts = ips.parsed(expand_node_list);
  refuse_mixed_loopback(hosts, ips.origin);
  const Setting* start = settings.find("start-port");
  const int first_port =
      start != nullptr ? start->integer(2, UINT16_MAX - spec.workers) : kPaddleStartPort;
  KnownNodes known{.count = static_cast<int>(hosts.size()), .master = {hosts[0], first_port - 1}};

  const Setting* host = settings.find("host");
  if (host != nullptr && host->source < ips.source && own_indices(hosts, spec.address).empty())
    spec.address.clear();
  const std::vector<int> own = own_indices(hosts, spec.address);
  if (spec.wanted_rank >= 0 && spec.wanted_rank < known.count) {
    known.rank = spec.wanted_rank;
  } else if (own.size() == 1) {
    known.rank = own[0];
  }
  // With a master, the list only says how the job begins, and others may join it.
  if (spec.store.endpoints.empty()) {
    if (known.rank < 0) {
      fail_invalid(own.empty() ? "no" : "more than one", " entry of ", ips.origin, " is this node",
                   spec.address.empty() ? "" : " (" + spec.address + ")",
                   ". Name its entry with --host");
    }
    spec.first_worker_port = first_port;
  }
  if (known.rank >= 0 && spec.address.empty()) spec.address = hosts[known.rank];
  return known;
}

KnownNodes nodes_from_endpoints(const Settings& settings, JobSpec& spec) {
  const std::string& origin = settings.strongest({"servers", "trainers"})->origin;
  spec.fixed_servers.all = read_endpoints(settings.find("servers"), std::nullopt);
  spec.fixed_workers.all = read_endpoints(settings.find("trainers"), std::nullopt);
  std::vector<std::string> hosts;
  add_hosts(spec.fixed_servers.all, hosts);
  add_hosts(spec.fixed_workers.all, hosts);
  if (hosts.empty()) fail_invalid(origin, " names no endpoint");
  refuse_mixed_loopback(hosts, origin);

  std::vector<int> own = own_indices(hosts, spec.address);
  // POD_IP may name an outward address while the lists say 127.0.0.1.
  if (own.empty() && net::is_loopback(hosts[0])) own = own_indices(hosts, "");
  if (own.empty() && spec.store.endpoints.empty()) {
    fail_invalid("no entry of ", origin, " is on this node. Name its address with --host");
  }
  if (own.size() > 1 && own.size() < hosts.size()) {
    fail_invalid(origin, " names this node both as ", hosts[own[0]], " and as ", hosts[own[1]],
                 ". Use one name, or choose with --host");
  }
  const auto take = [&](FixedEndpoints& fixed, int& count, const char* count_flag) {
    if (fixed.all.empty()) return;
    for (int i = 0; i < std::ssize(fixed.all); ++i) {
      const auto is_its_host = [&](int index) { return hosts[index] == fixed.all[i].host; };
      if (std::ranges::any_of(own, is_its_host)) fixed.own.push_back(i);
      if (std::ranges::count(fixed.all, fixed.all[i]) > 1) {
        fail_invalid(net::to_string(fixed.all[i]), " is listed twice");
      }
    }
    count = static_cast<int>(fixed.own.size());
    if (const Setting* idle = settings.find(count_flag)) {
      spec.notes.push_back(idle->origin + " has no effect beside a list of endpoints");
    }
  };
  take(spec.fixed_servers, spec.servers, "server-num");
  take(spec.fixed_workers, spec.workers, "trainer-num");

  if (!spec.gloo_port) spec.gloo_port = kPaddleGlooPort;
  if (!own.empty()) spec.address = hosts[own[0]];
  const bool alone = own.size() == hosts.size();
  return {alone ? 1 : static_cast<int>(hosts.size()),
          own.empty() ? -1 : own[0],
          {hosts[0], *spec.gloo_port + 1}};
}

}  // namespace convoy::launch
