#include "ps/client_state.h"

#include <thread>

#include "base/interrupt.h"
#include "base/system.h"

namespace convoy::ps {

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
Client::State::~State() {
  try {
    if (links.is_owner() && !links.is_closed()) flush();
  } catch (const std::exception& error) {
    notify(concat("the last steps were lost: ", error.what()));
  }
  links.close();
}

std::unique_lock<std::mutex> Client::State::turn() {
  // Checked first, since a fork may have copied the mutex in its locked state.
  if (!links.is_owner()) links.begin();
  std::unique_lock lock(mutex_, std::try_to_lock);
  for (Duration pause = 20us; !lock; pause = std::min(2 * pause, kWaitSlice)) {
    std::this_thread::sleep_for(pause);
    check_interrupt();
    std::ignore = lock.try_lock();
  }
  return lock;
}

const Client::State::Known& Client::State::describe(const std::string& table) {
  std::optional<Spec> spec;
  TableInfo info;
  for (Reader reply : links.ask_all(Op::kDescribe, [&](Writer out) { out.text(table); })) {
    spec = Spec::decode(reply.text());
    info.rows += reply.integer();
    info.bytes += reply.integer();
    info.steps = std::max(info.steps, reply.integer());
  }
  info.dim = static_cast<std::int64_t>(spec->dim());
  info.state_dim = static_cast<std::int64_t>(spec->width(Columns::kState));
  info.dense_size = static_cast<std::int64_t>(spec->dense_size());
  return known_.insert_or_assign(table, Known{*spec, info}).first->second;
}

const Client::State::Known& Client::State::known(const std::string& table) {
  const auto found = known_.find(table);
  return found != known_.end() ? found->second : describe(table);
}

const Spec& Client::State::sparse(const std::string& table) {
  const Spec& spec = known(table).spec;
  if (spec.dense_size() > 0) fail_invalid("table '", table, "' is dense, so it has no keys");
  return spec;
}

void Client::State::declare(const Spec& spec, bool is_new_rate) {
  links.ask_all(Op::kDeclare, [&](Writer out) { out.text(spec.encode()).integer(is_new_rate); });
  describe(spec.name());
}

void Client::State::pull(const Spec& spec, Keys keys, bool create, float* out) {
  if (is_geo()) return geo.pull(spec, keys, create, out);
  router.pull(spec, keys, Columns::kWeights, create, out);
}

void Client::State::flush() { geo.exchange(std::max(links.options().trainers, 1), mode.staleness); }

void Client::State::forget_tables() {
  ++changes;
  known_.clear();
  geo.forget();
}

}  // namespace convoy::ps
