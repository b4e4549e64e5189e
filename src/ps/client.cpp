#include <list>
#include <numeric>

#include "ps/client_state.h"
#include "ps/saves.h"

namespace convoy::ps {
namespace {

/// A dense vector as rows, the last filled up with zeros.
struct Blocks {
  explicit Blocks(const Spec& spec, std::span<const float> vector)
      : keys((spec.dense_size() + kDenseBlock - 1) / kDenseBlock),
        values(keys.size() * kDenseBlock) {
    if (spec.dense_size() == 0)
      fail_invalid("table '", spec.name(), "' is sparse, so it needs keys");
    if (vector.size() != spec.dense_size()) {
      fail_invalid("table '", spec.name(), "' has ", spec.dense_size(), " floats, not ",
                   vector.size());
    }
    std::iota(keys.begin(), keys.end(), 0);
    std::copy(vector.begin(), vector.end(), values.begin());
  }

  void send(Router& router, const Spec& spec, Change change) const {
    router.push(change, Pace::kNobody, 0, {{spec.name(), {&spec, {keys}, {values.data()}}}});
  }

  std::vector<Key> keys;
  std::vector<float> values;
};

}  // namespace

Client::Client(const ClientOptions& options) : state_(std::make_shared<State>(options)) {}

void Client::create_table(const std::string& table, std::int64_t dim,
                          const TableOptions& options) const {
  const auto turn = state_->turn();
  state_->declare(Spec(table, dim, 0, options));
}

void Client::create_dense(const std::string& table, std::span<const float> initial,
                          const TableOptions& options) const {
  if (initial.empty()) fail_invalid("the dense table '", table, "' would have no values");
  const Spec spec(table, kDenseBlock, std::ssize(initial), options);
  spec.check_finite(initial);
  const auto turn = state_->turn();
  state_->declare(spec);
  if (state_->links.options().rank == 0)
    Blocks(spec, initial).send(state_->router, spec, Change::kAssignIfAbsent);
  state_->links.ask_all(Op::kBarrier);
}

void Client::set_lr(const std::string& table, double lr) const {
  const auto turn = state_->turn();
  state_->declare(state_->describe(table).spec.with_lr(lr), true);
}

TableInfo Client::info(const std::string& table) const {
  const auto turn = state_->turn();
  return state_->describe(table).info;
}

void Client::pull(const std::string& table, Keys keys, std::span<float> out, bool create) const {
  const auto turn = state_->turn();
  const Spec& spec = state_->sparse(table);
  spec.check_size(out.size(), keys.size(), Columns::kWeights);
  state_->pull(spec, keys, create, out.data());
}

void Client::pull_state(const std::string& table, Keys keys, std::span<float> out) const {
  const auto turn = state_->turn();
  const Spec& spec = state_->sparse(table);
  spec.check_size(out.size(), keys.size(), Columns::kState);
  state_->router.pull(spec, keys, Columns::kState, false, out.data());
}

void Client::pull_dense(const std::string& table, std::span<float> out) const {
  const auto turn = state_->turn();
  const Spec& spec = state_->known(table).spec;
  Blocks blocks(spec, out);
  state_->pull(spec, blocks.keys, true, blocks.values.data());
  std::copy_n(blocks.values.begin(), out.size(), out.begin());
}

void Client::push(std::span<const Gradient> gradients) const {
  State& state = *state_;
  const auto turn = state.turn();
  Batches batches;
  std::list<Blocks> dense;
  for (const Gradient& gradient : gradients) {
    const State::Known& known = state.known(gradient.table);
    Batch& batch = batches[gradient.table];
    batch.spec = &known.spec;
    batch.steps = known.info.steps;
    if (known.spec.dense_size() > 0 && gradient.keys.empty()) {
      const Blocks& blocks = dense.emplace_back(known.spec, gradient.values);
      batch.keys.emplace_back(blocks.keys);
      batch.values.push_back(blocks.values.data());
      continue;
    }
    state.sparse(gradient.table)
        .check_size(gradient.values.size(), gradient.keys.size(), Columns::kWeights);
    batch.keys.push_back(gradient.keys);
    batch.values.push_back(gradient.values.data());
  }
  if (!state.is_geo()) {
    const Pace pace = state.mode.mode == Mode::kSync ? Pace::kRound : Pace::kSlowest;
    return state.router.push(Change::kGradient, pace, state.mode.staleness, batches);
  }
  state.geo.push(batches);
  if (state.geo.steps_since_exchange() >= state.mode.geo_steps) state.flush();
}

void Client::push(const std::string& table, Keys keys, std::span<const float> gradients) const {
  const Gradient gradient{table, keys, gradients};
  push({&gradient, 1});
}

void Client::assign(const std::string& table, Keys keys, std::span<const float> rows) const {
  const auto turn = state_->turn();
  const Spec& spec = state_->known(table).spec;
  state_->flush();
  ++state_->changes;
  if (spec.dense_size() > 0 && keys.empty())
    return Blocks(spec, rows).send(state_->router, spec, Change::kAssign);
  state_->sparse(table).check_size(rows.size(), keys.size(), Columns::kWeights);
  state_->router.push(Change::kAssign, Pace::kNobody, 0, {{table, {&spec, {keys}, {rows.data()}}}});
}

std::int64_t Client::shrink(const std::string& table, const ShrinkOptions& options) const {
  const int idle = options.max_idle.value_or(1);
  if (idle < 1 || idle > kMaxCount) fail_invalid("max_idle must be from 1 to ", kMaxCount);
  if (options.min_count < 0 || options.min_count > kMaxCount)
    fail_invalid("min_count must be from 0 to ", kMaxCount);
  const auto turn = state_->turn();
  state_->flush();
  ++state_->changes;
  const auto fill = [&](Writer out) {
    out.text(table).integer(options.max_idle.value_or(0));
    out.integer(options.min_count).real(options.decay);
  };
  std::int64_t dropped = 0;
  for (Reader reply : state_->links.ask_all(Op::kShrink, fill, 1h)) dropped += reply.integer();
  if (state_->after_shrink) state_->after_shrink(table, options);
  return dropped;
}

std::int64_t Client::save(const std::string& directory, std::int64_t step,
                          const SaveOptions& options) const {
  if (options.keep < 1) fail_invalid("keep must be at least 1, not ", options.keep);
  const auto turn = state_->turn();
  state_->flush();
  const auto newest = [&](std::vector<checkpoint::Id> ids) {
    ids.resize(std::min<std::size_t>(ids.size(), options.keep));
    return ids;
  };
  return Saves(state_->links, directory).save(step, options.incremental, newest).rows;
}

std::optional<std::int64_t> Client::load(const std::string& directory) const {
  const auto turn = state_->turn();
  const std::optional<checkpoint::Id> id = Saves(state_->links, directory).load_newest();
  if (!id) return std::nullopt;
  state_->forget_tables();
  return id->step;
}

void Client::set_mode(const ModeOptions& options) const {
  if (options.staleness < 0) fail_invalid("staleness must be 0 or more, not ", options.staleness);
  if (options.geo_steps < 1) fail_invalid("geo_steps must be at least 1, not ", options.geo_steps);
  const auto turn = state_->turn();
  state_->flush();
  if (options.mode != state_->mode.mode) state_->forget_tables();
  state_->mode = options;
  state_->kind = options.mode;
}

void Client::barrier() const {
  const auto turn = state_->turn();
  state_->flush();
  state_->links.ask_all(Op::kBarrier);
}

void Client::close() const {
  const auto turn = state_->turn();
  if (state_->links.is_closed()) return;
  state_->flush();
  state_->links.close();
}

}  // namespace convoy::ps
