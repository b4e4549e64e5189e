#include "train/embedding/trainer_role.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/memory.h"
#include "base/system.h"
#include "protocol/channel.h"
#include "ps/client_state.h"
#include "ps/role.h"
#include "telemetry/time_accounting.h"
#include "train/comm/join.h"
#include "train/embedding/embedding_session.h"

namespace convoy::train {
namespace {

/// Never destroyed, like the EmbeddingSession.
struct TrainerRole {
  Placement placement;
  int replacements = 0;  ///< Those that `group` has taken in.
  GroupPtr group;
  bool is_offered = false;
  bool is_forbidden = false;
};
TrainerRole& own_role() {
  static auto& role = *new TrainerRole;
  return role;
}

std::uint64_t replay_limit_in(const Environment& environment) {
  const int megabytes = lookup_integer(environment, "CONVOY_REPLAY_LIMIT_MB").value_or(0);
  if (megabytes < 0) fail_invalid("CONVOY_REPLAY_LIMIT_MB must be 0 or more, not ", megabytes);
  const int neighbours = std::max(lookup_integer(environment, "LOCAL_WORLD_SIZE").value_or(1), 1);
  return std::min(static_cast<std::uint64_t>(megabytes) * 1'000'000,
                  available_memory() / 4 / neighbours);
}

void regroup_trainers(int replacements, std::chrono::milliseconds timeout) {
  TrainerRole& role = own_role();
  const Placement& place = role.placement;
  const StorePtr store =
      open_tcp_store(place.store.value(), place.rank, place.rank == 0, timeout, timeout, true);
  role.group = make_process_group(
      c10::make_intrusive<c10d::PrefixStore>(concat("replacement_", replacements), store),
      place.rank, place.world_size, timeout);
  role.replacements = replacements;
}

}  // namespace

void join_servers(std::chrono::milliseconds timeout, bool saves) {
  const Environment environment = current_environment();
  const std::vector<std::string> servers = ps::listed_servers(environment);
  if (EmbeddingSession::find() != nullptr || servers.empty() || ps::is_server(environment)) return;
  const Placement& place = own_role().placement = read_placement(environment);
  EmbeddingSession::open({servers, std::nullopt, timeout, place.world_size, place.rank},
                         {saves ? replay_limit_in(environment) : 0, place.replaces_a_trainer});
}

void leave_servers(bool has_failed) {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr || !session->client().state().links.is_owner()) return;
  try {
    if (has_failed) {
      const auto turn = session->client().state().turn();
      session->client().state().links.abandon();
    }
    session->client().close();
  } catch (const Error& error) {
    notify(concat("the last steps did not reach the servers: ", error.what()));
  }
}

void run_server(const ps::ServerOptions& options) {
  const Environment environment = current_environment();
  if (!ps::is_server(environment))
    fail_invalid("this process is a trainer. Call run_server only where job.is_server");
  ps::serve(ps::own_endpoint(environment), ps::token_in(environment), options);
}

bool meet_at_servers() {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr) return false;
  const telemetry::CommunicationScope waiting;
  session->client().barrier();
  session->note_change();
  const ps::Client::State& state = session->client().state();
  if (state.replacements > own_role().replacements && own_role().placement.store)
    regroup_trainers(state.replacements, state.links.options().timeout);
  return true;
}

bool is_catching_up() { return own_role().placement.replaces_a_trainer && !own_role().group; }

GroupPtr regrouped_trainers() { return own_role().group; }

void note_epoch_at_servers(std::int64_t loop, std::int64_t epoch) {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr) return;
  ps::Client::State& state = session->client().state();
  const auto turn = state.turn();
  if (!state.links.keeps_log() || state.links.options().trainers < 2) return;
  if (state.mode.mode == ps::Mode::kSync || own_role().is_forbidden)
    return forbid_replacement(false);
  state.links.ask_all(ps::Op::kBeginEpoch,
                      [&](ps::Writer out) { out.integer(loop).integer(epoch); });
  // An offer counts as progress, which a replacement has not made while it catches up.
  if (!is_catching_up()) protocol::report(protocol::Replaceable{true});
  own_role().is_offered = true;
}

void forbid_replacement(bool for_good) {
  own_role().is_forbidden |= for_good;
  if (std::exchange(own_role().is_offered, false)) protocol::report(protocol::Replaceable{false});
}

}  // namespace convoy::train
