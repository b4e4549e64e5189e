#include "ps/client_state.h"
#include "ps/saves.h"

namespace convoy::ps {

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
  state_->barrier();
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
  const Lookup lookup{state_->sparse(table).name(), keys, out, create};
  state_->pull({&lookup, 1});
}

void Client::pull(std::span<const Lookup> lookups) const {
  const auto turn = state_->turn();
  state_->pull(lookups);
}

void Client::pull_state(const std::string& table, Keys keys, std::span<float> out) const {
  const auto turn = state_->turn();
  const Spec& spec = state_->sparse(table);
  spec.check_size(out.size(), keys.size(), Columns::kState);
  state_->router.pull({&spec, keys, Columns::kState, false, out.data()});
}

void Client::pull_dense(const std::string& table, std::span<float> out) const {
  const auto turn = state_->turn();
  if (state_->known(table).spec.dense_size() == 0)
    fail_invalid("table '", table, "' is sparse, so it needs keys");
  const Lookup lookup{table, {}, out};
  state_->pull({&lookup, 1});
}

void Client::push(std::span<const Gradient> gradients) const { push(gradients, {}); }

void Client::push(std::span<const Gradient> gradients, std::span<const Lookup> next) const {
  const auto turn = state_->turn();
  state_->push({}, gradients, next);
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
  state_->router.push({Change::kAssign}, {{table, {&spec, {keys}, {rows.data()}}}});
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
  for (Reader reply : state_->links.ask_all(Op::kShrink, fill, 6h)) dropped += reply.integer();
  if (state_->after_shrink) state_->after_shrink(table, options);
  return dropped;
}

std::int64_t Client::save(const std::string& directory, std::int64_t step,
                          const SaveOptions& options) const {
  if (options.keep < 1) fail_invalid("keep must be at least 1, not ", options.keep);
  auto turn = state_->turn();
  state_->flush();
  Saves saves(state_->links, directory);
  const Saves::Begun save = saves.begin(step, options.incremental);
  turn.unlock();
  const auto newest = [&](std::vector<checkpoint::Id> ids) {
    ids.resize(std::min<std::size_t>(ids.size(), options.keep));
    return ids;
  };
  saves.store(save, newest);
  return save.rows;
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
  state_->barrier();
}

void Client::close() const {
  const auto turn = state_->turn();
  if (state_->links.is_closed()) return;
  state_->flush();
  state_->links.close();
}

}  // namespace convoy::ps
