#include "ps/table_registry.h"

#include "ps/kernels.h"

namespace convoy::ps {

Table& TableRegistry::table_of(const std::string& name) {
  const auto found = entries_.find(name);
  if (found != entries_.end()) return *found->second.table;
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [known, entry] : entries_) names.push_back(known);
  const std::string shown = name.substr(0, 200);
  const std::optional<std::string> near = closest(shown, names);
  fail_invalid("there is no table '", shown, "'. ",
               near ? concat("Did you mean '", *near, "'?") : "Create it first");
}

void TableRegistry::declare(const Spec& spec, bool is_new_rate) {
  const auto lock = all_.own();
  if (const auto found = entries_.find(spec.name()); found != entries_.end()) {
    found->second.table->redeclare(spec);
  } else {
    if (entries_.size() >= kMaxTables) fail_invalid("a server has at most ", kMaxTables, " tables");
    auto table = std::make_unique<Table>(spec, budget_, parallel_);
    entries_[spec.name()].table = std::move(table);
  }
  if (is_new_rate) return;
  entries_[spec.name()].is_declared = true;
  entries_[spec.name()].table->declared_lr = spec.options().lr;
}

void TableRegistry::inspect(const std::string& name,
                            const std::function<void(const Table&)>& action) {
  const auto lock = all_.own();
  action(table_of(name));
}

bool TableRegistry::pull(std::span<const Pull> pulls, Writer out, PulledRows& pulled) {
  const auto lock = all_.share();
  std::vector<Table*> tables;
  std::vector<std::size_t> offsets;  // The frame moves as it grows.
  std::size_t floats = 0;
  for (const Pull& pull : pulls) {
    const Table& table = *tables.emplace_back(&table_of(pull.table));
    const std::size_t count = pull.keys.size() * table.spec().width(pull.columns);
    offsets.push_back(out.reserve<float>(count));
    floats += count;
  }
  std::vector<std::optional<Table::Found>> found(pulls.size());
  parallel_.run(pulls.size(), floats, [&](std::size_t i) {
    const Pull& pull = pulls[i];
    found[i] = tables[i]->pull(pull.keys, pull.columns, pull.create, out.at<float>(offsets[i]));
  });
  if (std::exchange(pulled.moves, moves_) != moves_) pulled.by_table.clear();
  bool has_created = false;
  for (std::size_t i = 0; i < pulls.size(); ++i) {
    has_created |= found[i]->has_created;
    if (!pulls[i].create || found[i]->missing > 0) continue;
    auto& [keys, rows] = pulled.by_table[pulls[i].table];
    keys.assign(pulls[i].keys.begin(), pulls[i].keys.end());
    rows = std::move(found[i]);
  }
  return has_created;
}

void TableRegistry::check(const Push& push) {
  const auto lock = all_.share();
  for (const Update& update : push.updates) {
    table_of(update.table).check(push.change, update);
    std::ignore = Stripes(update.keys, 1);
  }
}

void TableRegistry::apply(const Push& push) {
  apply(push.change, push.updates, push.rate_factor, push.pulled);
}

void TableRegistry::apply(Change change, std::span<const Update> updates, double rate_factor,
                          PulledRows* pulled) {
  const auto lock = all_.share();
  std::size_t floats = 0;
  for (const Update& update : updates) floats += update.values.size();
  std::vector<std::optional<Table::Found>> found(updates.size());
  parallel_.run(updates.size(), floats, [&](std::size_t i) {
    Table& table = table_of(updates[i].table);
    if (pulled != nullptr && pulled->moves == moves_) {
      const auto last = pulled->by_table.find(updates[i].table);
      if (last != pulled->by_table.end() && std::ranges::equal(last->second.first, updates[i].keys))
        found[i] = std::exchange(last->second.second, std::nullopt);
    }
    if (found[i]) return table.check(change, updates[i]);
    found[i] = table.prepare(change, updates[i]);
  });
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < updates.size(); ++i) {
    if (found[i]->bytes > 0) budget_.require(bytes += found[i]->bytes, updates[i].table);
  }
  parallel_.run(updates.size(), floats, [&](std::size_t i) {
    table_of(updates[i].table).apply(change, updates[i], *found[i], rate_factor);
  });
  ++steps_;
}

double TableRegistry::apply_round(std::span<const Push* const> pushes) {
  const Push& first = *pushes[0];
  std::map<std::string, std::vector<const Update*>> by_table;
  for (const Push* push : pushes) {
    if (push->change != first.change) {
      fail(ErrorKind::kMismatch,
           "some trainers clip the tables' gradients in this step, and others do not");
    }
    for (const Update& update : push->updates) by_table[update.table].push_back(&update);
  }
  std::vector<GradientMean> means = std::exchange(measured_, {});
  if (first.change == Change::kGradient && pushes.size() == 1) {
    apply(first);
    return 0;
  }
  if (first.change == Change::kMeasured) {
    for (GradientMean& mean : means) mean.scale(static_cast<float>(first.scale));
  } else {
    means.clear();
    const auto lock = all_.share();
    for (const auto& [name, updates] : by_table)
      means.emplace_back(updates, pushes.size(), table_of(name).spec().dim(), parallel_);
  }
  std::vector<Update> updates;
  updates.reserve(means.size());
  for (const GradientMean& mean : means) updates.push_back(mean.update());
  if (first.change != Change::kMeasure) {
    apply(Change::kGradient, updates, first.rate_factor);
    return 0;
  }
  double squares = 0;
  for (const Update& update : updates) squares += sum_of_squares(update.values);
  measured_ = std::move(means);
  return squares;
}

std::size_t TableRegistry::shrink(const std::string& name, const ShrinkOptions& options) {
  const Lock slow = lock_out_saves();
  const auto lock = all_.own();
  ++moves_;
  const std::size_t dropped = table_of(name).shrink(options);
  has_shrunk_ = true;
  return dropped;
}

TableRegistry::Status TableRegistry::status_while_owned() const {
  Status status{.base = has_shrunk_ ? "" : base_};
  for (const auto& [name, entry] : entries_) {
    status.rows += entry.table->rows.size();
    status.unsaved_rows += entry.table->rows.unsaved();
  }
  return status;
}

TableRegistry::Status TableRegistry::status() {
  const auto lock = all_.own();
  return status_while_owned();
}

std::optional<std::int64_t> TableRegistry::unsaved_steps() const {
  return steps_at_base_ >= 0 ? std::optional(steps_ - steps_at_base_) : std::nullopt;
}

}  // namespace convoy::ps
