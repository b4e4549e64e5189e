#include "ps/role.h"

#include <unistd.h>

#include <csignal>

#include "base/interrupt.h"
#include "base/system.h"
#include "base/text_file.h"
#include "protocol/channel.h"
#include "ps/server.h"

namespace convoy::ps {
namespace {

std::atomic<int> stop_signal = 0;

/// While this lives, the signals on which trainers save are only recorded.
class DeferredStop {
 public:
  DeferredStop() {
    stop_signal = 0;
    struct sigaction action{};
    action.sa_handler = [](int signal) { stop_signal = signal; };
    action.sa_flags = SA_RESTART;
    const auto more = lookup(current_environment(), "CONVOY_PREEMPT_SIGNAL").value_or("TERM");
    for (const std::string& name : split("TERM," + more, ',')) {
      const std::optional<int> signal = catchable_signal(name);
      if (signal && !previous_.contains(*signal))
        ::sigaction(*signal, &action, &previous_[*signal]);
    }
  }
  DeferredStop(const DeferredStop&) = delete;
  DeferredStop& operator=(const DeferredStop&) = delete;
  ~DeferredStop() {
    for (const auto& [signal, action] : previous_) ::sigaction(signal, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> previous_;
};

}  // namespace

bool is_server(const Environment& environment) {
  const std::string role = lookup(environment, "TRAINING_ROLE")
                               .value_or(lookup(environment, "PADDLE_ROLE").value_or("TRAINER"));
  if (role != "PSERVER" && role != "TRAINER")
    fail_invalid("TRAINING_ROLE must be PSERVER or TRAINER, not '", role, '\'');
  return role == "PSERVER";
}

net::Endpoint own_endpoint(const Environment& environment) {
  const auto host = lookup(environment, "POD_IP");
  const auto port = lookup_integer(environment, "PADDLE_PORT");
  if (!host || !port) {
    fail_invalid("a server needs its address in POD_IP and PADDLE_PORT. Start it with `convoy run ",
                 "--server_num N`, or `convoy serve --listen HOST:PORT`");
  }
  return net::parse_endpoint(net::to_string({*host, *port}));
}

std::vector<std::string> listed_servers(const Environment& environment) {
  return split(lookup(environment, "PADDLE_PSERVERS_IP_PORT_LIST").value_or(""), ',');
}

std::string token_in(const Environment& environment) {
  if (const auto token = lookup(environment, "CONVOY_TOKEN")) return std::string(trim(*token));
  const auto file = lookup(environment, "CONVOY_TOKEN_FILE");
  return file ? read_secret_file(*file, "token file") : "";
}

void serve(const net::Endpoint& address, const std::string& token, const ServerOptions& options,
           bool stays) {
  allow_all_descriptors();
  const DeferredStop deferred;
  Server server(address, token, {.memory_limit = options.memory_limit});
  notify("serving parameters on " + net::to_string({address.host, server.port()}));
  if (token.empty() && address.host != "localhost" && !net::is_loopback(address.host)) {
    notify(
        "warning: without a token, anyone who can reach this server can read and change its "
        "tables, and make it write saves. Set CONVOY_TOKEN on all nodes");
  }

  TrainerSync::TrainerCounts counts;
  for (bool has_told = false;; std::this_thread::sleep_for(kWaitSlice)) {
    check_interrupt();
    const int signal = stop_signal;
    counts = server.service().sync().counts();
    const bool are_done = counts.trainers > 0 && counts.finished + counts.lost == counts.trainers;
    if (signal != 0 && !are_done && !std::exchange(has_told, true)) {
      server.service().sync().end_grace();
      // If it came to this process alone, the launcher passes it on to the trainers.
      protocol::report(protocol::Stopping{signal, true});
    }
    if (counts.connected == 0 && ((are_done && !stays) || signal != 0)) break;
  }
  if (const std::int64_t steps = server.service().registry().unsaved_steps().value_or(0); steps > 0)
    notify(concat("a resume rolls back the ", counted(steps, "step"),
                  " since this server's last save"));
  if (stop_signal == 0 && counts.finished == 0)
    fail(ErrorKind::kPeerLost, "the server lost a peer: no trainer is left, and none has finished");
}

}  // namespace convoy::ps
