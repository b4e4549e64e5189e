// The part of TableRegistry that saves and loads.

#include "ps/table_registry.h"

namespace convoy::ps {
namespace {

/// A client has this long between the two requests of a save.
constexpr Duration kTimeToBeginWriting = 30s;
/// From this share of their limit on, the queued copies delay each push, up to kLongestDelay.
constexpr double kLoadThatDelays = 0.75;
constexpr Duration kLongestDelay = 10ms;

}  // namespace

void TableRegistry::end_save() {
  const Lock lock(save_mutex_);
  save_.reset();
  save_ended_.notify_all();
}

bool TableRegistry::drop_expired_save(Lock& lock) {
  if (!save_ || save_->is_taken || Clock::now() < save_->expires_at) return false;
  save_->is_taken = true;
  const std::shared_ptr<TableSnapshot> snapshot = save_->snapshot;
  lock.unlock();
  snapshot->discard();
  end_save();
  lock.lock();
  return true;
}

/// The storage's operations have the deadlines of this wait.
TableRegistry::Lock TableRegistry::lock_out_saves() {
  Lock slow(slow_mutex_);
  Lock lock(save_mutex_);
  while (save_ && !drop_expired_save(lock)) save_ended_.wait_for(lock, 100ms);
  return slow;
}

void TableRegistry::expire_unwritten_save() {
  const Lock lock(save_mutex_);
  if (save_) save_->expires_at = TimePoint::min();
}

TableRegistry::Delay TableRegistry::push_delay() {
  Lock lock(save_mutex_);
  if (!save_ || drop_expired_save(lock)) return {};
  const double excess = (save_->snapshot->queue_load() - kLoadThatDelays) / (1 - kLoadThatDelays);
  return {std::chrono::duration_cast<Duration>(kLongestDelay * std::clamp(excess, 0.0, 1.0)),
          excess >= 1};
}

std::shared_ptr<const TableSnapshot> TableRegistry::begin_save(const std::string& stamp,
                                                               const std::string& parent) {
  {
    // The client begins again if another server has refused an incremental save.
    const Lock lock(save_mutex_);
    if (save_ && save_->stamp == stamp) save_->expires_at = TimePoint::min();
  }
  const Lock slow = lock_out_saves();
  const auto owned = all_.own();
  if (!parent.empty() && status_while_owned().base != parent)
    fail(ErrorKind::kMismatch, "another client has saved, loaded or shrunk during this save");
  std::vector<Table*> tables;
  tables.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) tables.push_back(entry.table.get());
  base_.clear();
  has_shrunk_ = false;
  const Lock lock(save_mutex_);
  save_ = {std::make_shared<TableSnapshot>(tables, !parent.empty(), limits_), stamp, steps_,
           Clock::now() + kTimeToBeginWriting};
  return save_->snapshot;
}

checkpoint::Manifest TableRegistry::write_save(const std::string& stamp,
                                               const std::function<checkpoint::Directory()>& open,
                                               const checkpoint::Label& label,
                                               Partition partition) {
  Lock lock(save_mutex_);
  if (!save_ || save_->stamp != stamp || std::exchange(save_->is_taken, true))
    fail(ErrorKind::kPeerLost, "it was restarted, or has waited too long, since the save began");
  const RunningSave save = *save_;
  lock.unlock();
  checkpoint::Manifest receipt;
  try {
    receipt = save.snapshot->write(open(), label, partition);
  } catch (...) {
    save.snapshot->discard();
    end_save();
    throw;
  }
  {
    const auto owned = all_.own();
    base_ = stamp;
    steps_at_base_ = save.steps;
  }
  end_save();
  return receipt;
}

TableRegistry::Staged TableRegistry::stage(const checkpoint::Directory& directory,
                                           const std::vector<checkpoint::Id>& chain,
                                           const std::string& stamp, bool is_again,
                                           Partition partition) {
  const Lock slow = lock_out_saves();
  auto owned = all_.own();
  staged_.clear();
  staged_base_.clear();
  const Status now = status_while_owned();
  if (now.base == stamp && now.unsaved_rows == 0 && unsaved_steps() == 0) return {now.rows};
  for (auto& [name, entry] : entries_) {
    if (!is_again || entry.loaded_from != stamp) continue;
    ++moves_;
    entry.table->rows.retain([](float*) { return false; });
    base_.clear();
  }
  owned.unlock();

  TablesByName tables;
  const auto load = [&](const SavedTable& saved, std::span<const StoredBlock> blocks) {
    std::unique_ptr<Table>& table = tables[saved.spec.name()];
    if (!table) table = std::make_unique<Table>(saved.spec, budget_, parallel_);
    table->redeclare(saved.spec);
    table->declared_lr = saved.declared_lr;
    table->steps = std::max(table->steps.load(), saved.steps);
    for (const StoredBlock& block : blocks) block.load_into(*table, partition, budget_);
  };
  for (const checkpoint::Id& id : chain)
    visit_tables(checkpoint::Reading(directory, id), partition, load);

  owned = all_.own();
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

void TableRegistry::adopt(Adoption adoption) {
  const Lock slow = lock_out_saves();
  const auto owned = all_.own();
  TablesByName tables = std::exchange(staged_, {});
  const std::string base = std::exchange(staged_base_, "");
  if (adoption == Adoption::kDrop || base.empty()) return;
  ++moves_;
  for (auto& [name, table] : tables) {
    const auto found = entries_.find(name);
    if (found == entries_.end() || !found->second.is_declared) continue;
    const Table& live = *found->second.table;
    const double saved_lr = table->spec().options().lr;
    const bool keeps_rate = adoption == Adoption::kResume &&
                            live.declared_lr == table->declared_lr &&
                            saved_lr != live.spec().options().lr;
    table->redeclare(keeps_rate ? live.spec().with_lr(saved_lr) : live.spec());
    table->declared_lr = live.declared_lr;
  }
  for (auto& [name, table] : tables) {
    Entry& entry = entries_[name];
    entry.table = std::move(table);
    entry.loaded_from = base;
    entry.is_declared |= adoption == Adoption::kRestore;
  }
  // A table that the save lacks stays as it is, so only a full save would have all of it.
  base_ = entries_.size() == tables.size() ? base : "";
  has_shrunk_ = false;
  steps_at_base_ = steps_.load();
}

}  // namespace convoy::ps
