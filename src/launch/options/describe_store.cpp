#include <algorithm>

#include "base/text_file.h"
#include "launch/options/describe.h"

namespace convoy::launch {
namespace {

constexpr int kRendezvousPort = 29400;
constexpr int kEtcdPort = 2379;

/// From a file if a flag names one, and otherwise from a variable, which beats a weaker source.
std::string read_secret(const Setting* file, const Environment& environment, const char* variable,
                        const char* what) {
  const auto value = lookup(environment, variable);
  if (file == nullptr || (value && file->source != Setting::Source::kCommandLine)) {
    return std::string(trim(value.value_or("")));
  }
  return read_secret_file(file->text, what);
}

/// Removes a scheme such as "etcd://" from the text, and returns its name.
std::string take_scheme(std::string& text) {
  const std::size_t end = text.find("://");
  std::string scheme = end == std::string::npos ? "" : text.substr(0, end);
  if (!scheme.empty()) text.erase(0, end + 3);
  while (text.ends_with('/')) text.pop_back();
  return scheme;
}

void read_endpoints(const Setting& setting, bool& wants_tls, StoreSpec& store) {
  for (std::string item : split(setting.text, ',')) {
    const std::string scheme = take_scheme(item);
    if (scheme == "etcd" || scheme == "etcds") store.kind = StoreSpec::Kind::kEtcd;
    const bool etcd = store.kind == StoreSpec::Kind::kEtcd;
    wants_tls |= scheme == "etcds" || scheme == "https";
    if (!scheme.empty() && scheme != "http" &&
        !(etcd && (scheme == "https" || scheme.starts_with("etcd")))) {
      setting.reject("HOST:PORT, or etcd://HOST:PORT,HOST:PORT, or etcds:// for TLS");
    }
    store.endpoints.push_back(setting.with(item).endpoint(etcd ? kEtcdPort : kRendezvousPort));
  }
  if (store.endpoints.empty() ||
      (store.endpoints.size() > 1 && store.kind != StoreSpec::Kind::kEtcd)) {
    setting.reject("one HOST:PORT, or a list after etcd://");
  }
}

/// The store's address, by whichever spelling comes from the strongest source.
void read_address(const Settings& settings, bool& wants_tls, JobSpec& spec) {
  const std::vector<std::string> spellings{"master", "elastic-server", "rdzv-endpoint",
                                           "master-addr", "master-port"};
  const Setting* chosen = settings.strongest(spellings);
  const Setting* host = settings.find("master-addr");
  const Setting* port = settings.find("master-port");
  if (const Setting* backend = settings.find("rdzv-backend")) {
    if (backend->text == "etcd" || backend->text == "etcd-v2") {
      if (chosen == nullptr || chosen == host || chosen == port)
        fail_invalid(backend->origin, " needs --rdzv-endpoint");
      spec.store.kind = StoreSpec::Kind::kEtcd;
    } else if (backend->text != "static" && backend->text != "c10d") {
      fail_invalid(backend->origin, ' ', backend->text,
                   " is refused: the launcher runs no Python plug-ins. Use static, c10d or etcd");
    }
  }
  if (chosen == nullptr) return;
  if (chosen == host || chosen == port) {
    if (port != nullptr && port->integer(0, UINT16_MAX) != 0)
      spec.master_port = port->integer(0, UINT16_MAX);
    spec.store.endpoints = {(host != nullptr ? *host : chosen->with("127.0.0.1"))
                                .endpoint(spec.master_port.value_or(kTorchrunPort))};
    if (host != nullptr && host->endpoint(0).port != 0) spec.master_port = host->endpoint(0).port;
    return;
  }
  for (const auto& name : spellings) {
    const Setting* other = settings.find(name);
    if (other != nullptr && other != chosen && other->source == chosen->source) {
      spec.notes.push_back(concat(other->origin, " has no effect beside ", chosen->origin));
    }
  }
  spec.store.is_paddle_elastic = chosen == settings.find("elastic-server");
  if (spec.store.is_paddle_elastic) spec.store.kind = StoreSpec::Kind::kEtcd;
  read_endpoints(*chosen, wants_tls, spec.store);
}

void read_etcd_access(const Settings& settings, std::map<std::string, Setting>& conf,
                      bool wants_tls, JobSpec& spec) {
  // torchrun's two etcd backends each have their own names for these.
  const auto path = [&](const char* flag, std::initializer_list<const char*> keys) {
    std::string value;
    for (const char* key : keys) {
      if (const auto entry = conf.extract(key)) value = entry.mapped().text;
    }
    return settings.text(flag, value);
  };
  const net::TlsFiles files{path("etcd-cacert", {"cacert", "ca_cert"}),
                            path("etcd-cert", {"cert", "ssl_cert"}),
                            path("etcd-key", {"key", "ssl_cert_key"})};
  if (files.certificate.empty() != files.key.empty())
    fail_invalid("--etcd-cert and --etcd-key go together");
  if (const auto protocol = conf.extract("protocol"))
    wants_tls |= protocol.mapped().one_of({"http", "https"}) == "https";
  StoreSpec& store = spec.store;
  if (wants_tls || !files.authority.empty() || !files.certificate.empty()) store.tls = files;

  store.user = settings.text("etcd-user");
  store.password = read_secret(settings.find("etcd-password-file"), spec.environment,
                               "CONVOY_ETCD_PASSWORD", "password file");
  if (!store.user.empty() && store.password.empty()) {
    fail_invalid("--etcd-user needs a password, in CONVOY_ETCD_PASSWORD or --etcd-password-file");
  }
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

void describe_store(const Settings& settings, JobSpec& spec) {
  bool wants_tls = false;
  read_address(settings, wants_tls, spec);
  spec.store.token =
      read_secret(settings.find("token-file"), spec.environment, "CONVOY_TOKEN", "token file");

  auto conf = read_rendezvous_conf(settings);
  if (spec.store.kind == StoreSpec::Kind::kEtcd) {
    read_etcd_access(settings, conf, wants_tls, spec);
  } else {
    if (const auto is_host = conf.extract("is_host"))
      spec.store.is_host = is_host.mapped().boolean();
    const Setting* idle = settings.strongest(
        {"etcd-cacert", "etcd-cert", "etcd-key", "etcd-user", "etcd-password-file"});
    if (idle != nullptr) spec.notes.push_back(idle->origin + " has no effect without etcd");
  }
  for (const char* time : {"timeout", "join_timeout", "last_call_timeout", "keep_alive_interval",
                           "keep_alive_max_attempt"}) {
    conf.erase(time);  // describe_recovery reads these.
  }
  for (const auto& [key, value] : conf)
    spec.notes.push_back(value.origin + " has no effect on this store");
}

}  // namespace convoy::launch
