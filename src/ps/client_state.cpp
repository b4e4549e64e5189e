#include "ps/client_state.h"

#include <list>
#include <numeric>
#include <thread>

#include "base/interrupt.h"
#include "base/system.h"

namespace convoy::ps {

namespace {

/// A server ends a wait at the barrier by the client's timeout, unless a trainer's replacement is
/// catching up.
constexpr Duration kLongestCatchUp = 24h;

}  // namespace

Blocks::Blocks(const Spec& spec, std::span<const float> vector)
    : keys((spec.dense_size() + kDenseBlock - 1) / kDenseBlock), values(keys.size() * kDenseBlock) {
  if (spec.dense_size() == 0) fail_invalid("table '", spec.name(), "' is sparse, so it needs keys");
  if (vector.size() != spec.dense_size()) {
    fail_invalid("table '", spec.name(), "' has ", spec.dense_size(), " floats, not ",
                 vector.size());
  }
  std::iota(keys.begin(), keys.end(), 0);
  std::copy(vector.begin(), vector.end(), values.begin());
}

void Blocks::send(Router& router, const Spec& spec, Change change) const {
  router.push({change}, {{spec.name(), {&spec, {keys}, {values.data()}}}});
}

/// Lookups as the router takes them.
class Client::State::Fetches {
 public:
  Fetches(State& state, std::span<const Lookup> lookups) {
    for (const Lookup& lookup : lookups) {
      const Spec& spec = state.known(lookup.table).spec;
      if (spec.dense_size() > 0 && lookup.keys.empty()) {
        Blocks& blocks = dense_.emplace_back(Blocks(spec, lookup.out), lookup.out).first;
        all.push_back({&spec, blocks.keys, Columns::kWeights, true, blocks.values.data()});
        continue;
      }
      state.sparse(lookup.table)
          .check_size(lookup.out.size(), lookup.keys.size(), Columns::kWeights);
      all.push_back({&spec, lookup.keys, Columns::kWeights, lookup.create, lookup.out.data()});
    }
  }

  /// Call it after the pull.
  void finish() const {
    for (const auto& [blocks, out] : dense_)
      std::copy_n(blocks.values.begin(), out.size(), out.begin());
  }

  std::vector<Fetch> all;

 private:
  std::list<std::pair<Blocks, std::span<float>>> dense_;
};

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

void Client::State::pull(std::span<const Lookup> lookups) {
  const Fetches fetches(*this, lookups);
  if (is_geo()) {
    for (const Fetch& fetch : fetches.all)
      geo.pull(*fetch.spec, fetch.keys, fetch.create, fetch.out);
  } else {
    router.pull(fetches.all);
  }
  fetches.finish();
}

double Client::State::push(PushHeader header, std::span<const Gradient> gradients,
                           std::span<const Lookup> next) {
  Batches batches;
  std::list<Blocks> dense;
  for (const Gradient& gradient : gradients) {
    const Known& table = known(gradient.table);
    Batch& batch = batches[gradient.table];
    batch.spec = &table.spec;
    batch.steps = table.info.steps;
    if (table.spec.dense_size() > 0 && gradient.keys.empty()) {
      const Blocks& blocks = dense.emplace_back(table.spec, gradient.values);
      batch.keys.emplace_back(blocks.keys);
      batch.values.push_back(blocks.values.data());
      continue;
    }
    sparse(gradient.table)
        .check_size(gradient.values.size(), gradient.keys.size(), Columns::kWeights);
    batch.keys.push_back(gradient.keys);
    batch.values.push_back(gradient.values.data());
  }
  const Fetches fetches(*this, next);  // In any mode, a bad lookup is refused before the push.
  if (is_geo()) {
    geo.push(batches, header.rate_factor);
    if (geo.steps_since_exchange() >= mode.geo_steps) flush();
    pull(next);
    return 0;
  }
  header.pace = mode.mode == Mode::kSync ? Pace::kRound : Pace::kSlowest;
  header.staleness = mode.staleness;
  const double squares = router.push(header, batches, fetches.all);
  fetches.finish();
  return squares;
}

std::string Client::State::barrier(const std::string& note) {
  const Duration patience = links.keeps_log() && mode.mode != Mode::kSync ? kLongestCatchUp : 0s;
  std::string heard;
  for (Reader reply : links.ask_all(Op::kBarrier, [&](Writer out) { out.text(note); }, patience)) {
    heard = reply.text();
    replacements = std::max(replacements.load(), static_cast<int>(reply.integer(0, INT32_MAX)));
  }
  return heard;
}

void Client::State::flush() { geo.exchange(std::max(links.options().trainers, 1), mode.staleness); }

void Client::State::forget_tables() {
  ++changes;
  known_.clear();
  geo.forget();
}

}  // namespace convoy::ps
