#include "ps/table_registry.h"

namespace convoy::ps {

std::shared_lock<std::shared_mutex> TableRegistry::share() {
  const std::scoped_lock gate(gate_);
  return std::shared_lock(all_);
}

std::unique_lock<std::shared_mutex> TableRegistry::own() {
  const std::scoped_lock gate(gate_);
  return std::unique_lock(all_);
}

TableRegistry::Entry& TableRegistry::entry_of(const std::string& name) {
  const auto found = entries_.find(name);
  if (found != entries_.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [known, entry] : entries_) names.push_back(known);
  const std::string shown = name.substr(0, 200);
  const std::optional<std::string> near = closest(shown, names);
  fail_invalid("there is no table '", shown, "'. ",
               near ? concat("Did you mean '", *near, "'?") : "Create it first");
}

void TableRegistry::declare(const Spec& spec, bool is_new_rate) {
  const auto lock = own();
  if (const auto found = entries_.find(spec.name()); found != entries_.end()) {
    found->second.table->redeclare(spec);
  } else {
    if (entries_.size() >= kMaxTables) fail_invalid("a server has at most ", kMaxTables, " tables");
    auto table = std::make_unique<Table>(spec, budget_);
    entries_[spec.name()].table = std::move(table);
  }
  if (is_new_rate) return;
  entries_[spec.name()].is_declared = true;
  entries_[spec.name()].table->declared_lr = spec.options().lr;
}

void TableRegistry::use(const std::string& name, const std::function<void(Table&)>& action) {
  const auto shared = share();
  Entry& entry = entry_of(name);
  const std::scoped_lock lock(entry.mutex);
  action(*entry.table);
}

void TableRegistry::check(std::span<const Update> gradients) {
  for (const Update& update : gradients) {
    use(update.table, [&](const Table& table) {
      table.spec().check_size(update.values.size(), update.keys.size(), Columns::kWeights);
      table.spec().check_finite(update.values);
    });
  }
}

void TableRegistry::apply(Change change, std::span<const Update> updates) {
  const auto shared = share();
  std::vector<std::unique_lock<std::mutex>> locks;
  locks.reserve(updates.size());
  std::uint64_t bytes = 0;
  for (const Update& update : updates) {
    Entry& entry = entry_of(update.table);
    locks.emplace_back(entry.mutex);
    const std::uint64_t more = entry.table->prepare(change, update);
    bytes += more;
    if (more > 0) budget_.require(bytes, update.table);
  }
  for (const Update& update : updates) entry_of(update.table).table->apply(change, update);
  ++steps_since_base_;
}

void TableRegistry::apply_mean(std::span<const std::vector<Update>* const> pushes) {
  if (pushes.size() == 1) return apply(Change::kGradient, *pushes[0]);
  struct Sum {
    std::vector<Keys> keys;
    std::vector<const float*> values;
    KeySet set;
    std::vector<float> mean;
  };
  std::map<std::string, Sum> sums;
  for (const std::vector<Update>* push : pushes) {
    for (const Update& update : *push) {
      sums[update.table].keys.push_back(update.keys);
      sums[update.table].values.push_back(update.values.data());
    }
  }
  std::vector<Update> means;
  means.reserve(sums.size());
  for (auto& [name, sum] : sums) {
    std::size_t dim = 0;
    use(name, [&](const Table& table) { dim = table.spec().dim(); });
    sum.set.index(sum.keys);
    sum.mean = sum_by_key(sum.set, sum.keys, sum.values, dim);
    const float share = 1 / static_cast<float>(pushes.size());
    for (float& value : sum.mean) value *= share;
    means.push_back({name, 0, sum.set.unique(), sum.mean});
  }
  apply(Change::kGradient, means);
}

std::size_t TableRegistry::shrink(const std::string& name, const ShrinkOptions& options) {
  std::size_t dropped = 0;
  use(name, [&](Table& table) {
    dropped = table.shrink(options);
    has_shrunk_ = true;
  });
  return dropped;
}

TableRegistry::Status TableRegistry::status_while_owned() const {
  Status status{.base = has_shrunk_ ? "" : base_};
  for (const auto& [name, entry] : entries_) {
    status.rows += entry.table->rows.size();
    status.unsaved_rows += entry.table->unsaved;
  }
  return status;
}

TableRegistry::Status TableRegistry::status() {
  const auto lock = own();
  return status_while_owned();
}

std::optional<std::int64_t> TableRegistry::unsaved_steps() const {
  return has_had_base_ ? std::optional(steps_since_base_.load()) : std::nullopt;
}

Written TableRegistry::save(const checkpoint::Directory& directory, const checkpoint::Id& id,
                            const std::string& stamp, const std::string& parent,
                            Partition partition) {
  const auto lock = own();
  if (!parent.empty() && status_while_owned().base != parent)
    fail(ErrorKind::kMismatch, "another client has saved, loaded or shrunk during this save");
  std::vector<Table*> tables;
  tables.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) tables.push_back(entry.table.get());
  base_.clear();
  Written written = write_tables(directory, id, partition, tables, !parent.empty());
  base_ = stamp;
  has_shrunk_ = false;
  has_had_base_ = true;
  steps_since_base_ = 0;
  return written;
}

TableRegistry::Staged TableRegistry::stage(const checkpoint::Directory& directory,
                                           const std::vector<checkpoint::Id>& chain,
                                           const std::string& stamp, bool is_again,
                                           Partition partition) {
  const auto lock = own();
  staged_.clear();
  staged_base_.clear();
  const Status now = status_while_owned();
  if (now.base == stamp && now.unsaved_rows == 0 && steps_since_base_ == 0) return {now.rows};
  for (auto& [name, entry] : entries_) {
    if (!is_again || entry.loaded_from != stamp) continue;
    entry.table->rows.keep_if([](float*) { return false; });
    entry.table->unsaved = 0;
    base_.clear();
  }

  TablesByName tables;
  for (const checkpoint::Id& id : chain) read_tables(directory, id, partition, budget_, tables);
  Staged staged;
  for (const auto& [name, table] : tables) {
    const auto found = entries_.find(name);
    if (found != entries_.end())
      found->second.table->spec().check_same_rows(table->spec(), "the saved one");
    if (found == entries_.end() || !found->second.is_declared) staged.undeclared.push_back(name);
    staged.rows += table->rows.size();
  }
  for (const auto& [name, entry] : entries_) {
    if (!tables.contains(name)) staged.unsaved.push_back(name);
  }
  staged_ = std::move(tables);
  staged_base_ = stamp;
  return staged;
}

void TableRegistry::adopt(bool wanted) {
  const auto lock = own();
  TablesByName tables = std::exchange(staged_, {});
  const std::string base = std::exchange(staged_base_, "");
  if (!wanted || base.empty()) return;
  for (auto& [name, table] : tables) {
    const auto found = entries_.find(name);
    if (found == entries_.end() || !found->second.is_declared) continue;
    const Table& live = *found->second.table;
    const bool goes_on = live.declared_lr == table->declared_lr;
    table->redeclare(goes_on ? live.spec().with_lr(table->spec().options().lr) : live.spec());
    table->declared_lr = live.declared_lr;
  }
  for (auto& [name, table] : tables) {
    entries_[name].table = std::move(table);
    entries_[name].loaded_from = base;
  }
  // A table that the save lacks stays as it is, so only a full save would have all of it.
  base_ = entries_.size() == tables.size() ? base : "";
  has_shrunk_ = false;
  has_had_base_ = true;
  steps_since_base_ = 0;
}

}  // namespace convoy::ps
