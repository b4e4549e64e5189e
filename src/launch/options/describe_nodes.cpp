#include <algorithm>

#include "launch/options/config_file.h"
#include "launch/options/describe.h"
#include "launch/options/hosts.h"

namespace convoy::launch {
namespace {

constexpr int kStaticPort = 29500;
constexpr int kRendezvousPort = 29400;
constexpr std::size_t kMaxJobIdBytes = 128;

net::Endpoint read_endpoint(const Setting& setting, int default_port) {
  return setting.parsed(
      [&](const std::string& text) { return net::parse_endpoint(text, default_port); });
}

std::string read_token(const Settings& settings, JobSpec& spec) {
  const Setting* file = settings.find("token-file");
  const auto variable = lookup(spec.environment, "CONVOY_TOKEN");
  if (file == nullptr || (variable && file->source != Setting::Source::kCommandLine)) {
    return std::string(trim(variable.value_or("")));
  }
  std::string token(trim(read_text_file(file->text, "token file")));
  if (token.empty()) fail_invalid("the token file ", file->text, " is empty");
  return token;
}

/// The store that flags name, if they name one.
void read_store(const Settings& settings, JobSpec& spec) {
  StoreSpec& store = spec.store;
  store.token = read_token(settings, spec);
  const Setting* backend = settings.find("rdzv-backend");
  if (backend != nullptr && backend->text != "static" && backend->text != "c10d") {
    fail_invalid(backend->origin, ' ', backend->text,
                 " is refused: the launcher runs no Python plug-ins. Use static or c10d");
  }
  for (const auto& [key, value] : read_rendezvous_conf(settings)) {
    static const std::set<std::string> kTimes{"timeout", "join_timeout", "last_call_timeout",
                                              "keep_alive_interval", "keep_alive_max_attempt"};
    if (key == "is_host") {
      store.is_host = value.boolean();
    } else if (!kTimes.contains(key)) {
      spec.notes.push_back(value.origin + " has no effect on Convoy's store");
    }
  }

  const std::vector<std::string> spellings{"master", "rdzv-endpoint", "master-addr", "master-port"};
  const Setting* chosen = settings.strongest(spellings);
  const Setting* host = settings.find("master-addr");
  const Setting* port = settings.find("master-port");
  if (port != nullptr && port->integer(0, UINT16_MAX) != 0)
    spec.master_port = port->integer(0, UINT16_MAX);
  if (chosen == nullptr) return;
  if (chosen == host || chosen == port) {
    store.endpoints = {read_endpoint(host != nullptr ? *host : chosen->with("127.0.0.1"),
                                     spec.master_port.value_or(kStaticPort))};
    return;
  }
  for (const auto& name : spellings) {
    const Setting* other = settings.find(name);
    if (other != nullptr && other != chosen && other->source == chosen->source) {
      spec.notes.push_back(concat(other->origin, " has no effect beside ", chosen->origin));
    }
  }
  spec.master_port.reset();
  const std::string_view scheme = chosen->text.starts_with("http://") ? "http://" : "";
  store.endpoints = {
      read_endpoint(chosen->with(chosen->text.substr(scheme.size())), kRendezvousPort)};
}

/// `is_binding` says whether the count is a fact of the job rather than of its surroundings.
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
  return nodes_from_slurm(spec.environment);
}

void read_identity(const Settings& settings, JobSpec& spec) {
  if (const Setting* host = settings.find("host")) spec.address = read_endpoint(*host, 0).host;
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
  if (nnodes == nullptr) range = read_node_range({concat(known.count), "the number of nodes"});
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
  spec.policy.survives_node_loss = range.min < range.max;
  const bool nobody_can_join =
      settings.is_on("standalone") || (!store.endpoints.empty() && store.endpoints[0].port == 0);
  if (nobody_can_join && range.min > 1) {
    fail_invalid("a job of ", range.min,
                 " nodes needs a master with a port, and cannot be --standalone");
  }
  if (nobody_can_join) range = {1, 1};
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
  // With a rank and no master, torchrun meets on this machine. With neither, Paddle invites others.
  store.endpoints = {spec.wanted_rank >= 0
                         ? net::Endpoint{"127.0.0.1", kStaticPort}
                         : net::Endpoint{spec.address.empty()
                                             ? net::outward_address().value_or("127.0.0.1")
                                             : spec.address,
                                         0}};
}

}  // namespace

std::map<std::string, Setting> read_rendezvous_conf(const Settings& settings) {
  std::map<std::string, Setting> pairs;
  const Setting* conf = settings.find("rdzv-conf");
  if (conf == nullptr) return pairs;
  for (const auto& pair : split(conf->text, ',')) {
    const std::size_t equals = pair.find('=');
    if (equals == std::string::npos || equals == 0) conf->reject("KEY=VALUE,KEY=VALUE");
    const std::string key(trim(pair.substr(0, equals)));
    pairs[key] = {std::string(trim(pair.substr(equals + 1))), concat(key, " in ", conf->origin),
                  conf->source};
  }
  return pairs;
}

membership::NodeRange read_node_range(const Setting& setting) {
  const auto ends = split(setting.text, ':');
  const auto low = ends.empty() ? -1 : parse_integer(ends.front()).value_or(-1);
  const auto high = ends.empty() ? -1 : parse_integer(ends.back()).value_or(-1);
  // Paddle's --np raises what is too low, where the other spellings refuse it.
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
  read_store(settings, spec);
  if (bool is_binding = false; !settings.is_on("standalone") || spec.parameter_server) {
    if (const auto known = find_known_nodes(settings, spec, is_binding))
      adopt(*known, is_binding, nnodes, spec);
  } else if (const Setting* idle = settings.strongest({"ips", "master", "rdzv-endpoint"})) {
    spec.notes.push_back(idle->origin + " has no effect beside --standalone");
  }
  choose_store(settings, spec);
  if (spec.terms.job_id.empty()) spec.terms.job_id = "default";
  if (spec.wanted_rank >= spec.terms.nodes.max) {
    settings.find("node-rank")->reject("below the number of nodes, ", spec.terms.nodes.max);
  }
  if (spec.workers + spec.servers == 0 || (spec.workers == 0 && spec.terms.nodes.max == 1)) {
    fail_invalid("this node would start no trainer", spec.servers == 0 ? " and no server" : "");
  }
}

}  // namespace convoy::launch
