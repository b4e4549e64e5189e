#include <algorithm>

#include "launch/options/describe.h"
#include "launch/options/empty_values.h"
#include "launch/options/hosts.h"
#include "protocol/channel.h"

namespace convoy::launch {
namespace {

constexpr std::size_t kMaxJobIdBytes = 128;

/// Sets `is_binding` if the count is a requirement of the job, and not just a default from its
/// surroundings.
std::optional<KnownNodes> find_known_nodes(const Settings& settings, JobSpec& spec,
                                           bool& is_binding) {
  const Setting* ips = settings.find("ips");
  const Setting* start = settings.find("start-port");
  if (start != nullptr && start->source != Setting::Source::kEnvironment &&
      (ips == nullptr || !spec.store.endpoints.empty())) {
    spec.notes.push_back(start->origin + " has an effect only with --ips and without a master");
  }
  is_binding = spec.store.endpoints.empty();
  if (spec.parameter_server && settings.strongest({"servers", "trainers"}) != nullptr) {
    if (ips != nullptr)
      spec.notes.push_back(ips->origin + " has no effect beside lists of endpoints");
    return nodes_from_endpoints(settings, spec);
  }
  if (ips != nullptr) return nodes_from_ips(*ips, settings, spec);
  is_binding = false;
  if (auto cloud = nodes_from_paddle_cloud(spec)) return cloud;
  return nodes_from_slurm(spec);
}

void read_identity(const Settings& settings, JobSpec& spec) {
  if (const Setting* host = settings.find("host")) spec.address = host->endpoint(0).host;
  if (const Setting* rank = settings.find("node-rank"))
    spec.wanted_rank = rank->integer(-1, kMaxNodes);
  if (const Setting* port = settings.find("gloo-port"))
    spec.gloo_port = port->integer(1, UINT16_MAX - 1);
  if (const Setting* id = settings.find("job-id")) {
    const auto is_control = [](unsigned char c) { return c < ' '; };
    if (id->text.size() > kMaxJobIdBytes || std::ranges::any_of(id->text, is_control)) {
      id->reject("one line of at most ", kMaxJobIdBytes, " bytes");
    }
    spec.terms.job_id = id->text;
  }
  spec.policy.sort_by_address = settings.is_on("sort-ip");
}

void adopt(const KnownNodes& known, bool is_binding, const Setting* nnodes, JobSpec& spec) {
  membership::NodeRange& range = spec.terms.nodes;
  // The lists are binding, and a count in a variable must not overrule them.
  if (nnodes == nullptr || (is_binding && nnodes->source == Setting::Source::kEnvironment))
    range = read_node_range({concat(known.count), "the number of nodes"});
  if (known.count < range.min || known.count > range.max) {
    if (!is_binding) return;
    nnodes->reject("in accord with the ", counted(known.count, "listed node"));
  }
  spec.policy.expected_nodes = known.count;
  if (spec.wanted_rank < 0 && known.rank < range.max) spec.wanted_rank = known.rank;
  if (spec.store.endpoints.empty()) spec.store.endpoints = {known.master};
  if (spec.terms.job_id.empty()) spec.terms.job_id = known.job_id;
}

void choose_store(const Settings& settings, JobSpec& spec) {
  StoreSpec& store = spec.store;
  membership::NodeRange& range = spec.terms.nodes;
  const bool etcd = store.kind == StoreSpec::Kind::kEtcd;
  spec.policy.survives_node_loss = range.min < range.max || etcd;
  if (etcd && !settings.is_on("standalone")) return;
  store.kind = StoreSpec::Kind::kInProcess;
  const bool nobody_can_join =
      settings.is_on("standalone") || (!store.endpoints.empty() && store.endpoints[0].port == 0);
  if (nobody_can_join && range.min > 1) {
    fail_invalid("a job of ", range.min,
                 " nodes needs a master with a port, and cannot be --standalone");
  }
  if (nobody_can_join) {
    range = {1, 1};
    spec.policy.expected_nodes = 0;
  }
  if (range.max == 1) {
    const Setting* unused = settings.strongest({"master", "rdzv-endpoint"});
    if (unused != nullptr && !nobody_can_join) {
      spec.notes.push_back(unused->origin +
                           " has no effect on a job of one node. Did you forget --nnodes?");
    }
    if (spec.address.empty()) spec.address = "127.0.0.1";
    store.endpoints.clear();
    return;
  }
  store.kind = StoreSpec::Kind::kEmbedded;
  spec.master_port.reset();  // The store has it, and each attempt gets a fresh one.
  if (!store.endpoints.empty()) return;
  // Each node would otherwise host a store of its own.
  refuse_empty(settings, {"master", "master-addr", "rdzv-endpoint", "elastic-server"});
  // With a rank and no master, meet on this machine, as torchrun does. With neither, host a store
  // for others to join, as Paddle does.
  store.endpoints = {spec.wanted_rank >= 0
                         ? net::Endpoint{"127.0.0.1", kTorchrunPort}
                         : net::Endpoint{spec.address.empty()
                                             ? net::outward_address().value_or("127.0.0.1")
                                             : spec.address,
                                         0}};
}

}  // namespace

membership::NodeRange read_node_range(const Setting& setting) {
  const auto ends = split(setting.text, ':');
  const auto low = ends.empty() ? -1 : parse_integer(ends.front()).value_or(-1);
  const auto high = ends.empty() ? -1 : parse_integer(ends.back()).value_or(-1);
  // Paddle's --np raises a bound that is too low, while the other spellings refuse it.
  const bool lenient = setting.origin == "--np" || setting.origin == "PADDLE_ELASTIC_NP";
  if (ends.size() > 2 || std::min(low, high) < 0 || std::max(low, high) > kMaxNodes ||
      (!lenient && (low < 1 || high < low))) {
    setting.reject("N or MIN:MAX, from 1 to ", kMaxNodes);
  }
  const int min = std::max(static_cast<int>(low), 1);
  return {min, std::max(static_cast<int>(high), min)};
}

void describe_nodes(const Settings& settings, JobSpec& spec) {
  read_identity(settings, spec);
  const Setting* nnodes = settings.find("nnodes");
  if (nnodes != nullptr) spec.terms.nodes = read_node_range(*nnodes);
  describe_store(settings, spec);
  if (bool is_binding = false; !settings.is_on("standalone") || spec.parameter_server) {
    if (const auto known = find_known_nodes(settings, spec, is_binding))
      adopt(*known, is_binding, nnodes, spec);
  } else if (const Setting* idle = settings.strongest({"ips", "master", "rdzv-endpoint"})) {
    spec.notes.push_back(idle->origin + " has no effect beside --standalone");
  }
  const bool is_alone_by_default =
      spec.policy.expected_nodes == 0 && nnodes == nullptr && !settings.is_on("standalone");
  if (is_alone_by_default) refuse_empty(settings, {"ips", "nnodes"});
  choose_store(settings, spec);
  // What Paddle's clusters and Kubernetes' indexed Jobs call this node.
  for (const char* name : {"PADDLE_TRAINER_ID", "JOB_COMPLETION_INDEX"}) {
    const int index = lookup_integer(spec.environment, name).value_or(-1);
    const bool is_a_workers = spec.environment.contains(protocol::kChannelVariable);
    if (spec.wanted_rank < 0 && index >= 0 && index < spec.terms.nodes.max && !is_a_workers)
      spec.wanted_rank = index;
  }
  if (spec.terms.job_id.empty()) spec.terms.job_id = "default";
  if (spec.wanted_rank >= spec.terms.nodes.max) {
    if (const Setting* rank = settings.find("node-rank"))
      rank->reject("below the number of nodes, ", spec.terms.nodes.max);
    spec.wanted_rank = -1;  // It came from a list of nodes, and this one runs alone after all.
  }
  if (spec.workers + spec.servers == 0 || (spec.workers == 0 && spec.terms.nodes.max == 1)) {
    fail_invalid("this node would start no trainer", spec.servers == 0 ? " and no server" : "");
  }
}

}  // namespace convoy::launch
