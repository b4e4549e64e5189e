#include "store/table.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace convoy::store {

Revision Table::revision_of(const std::string& key) const {
  const auto entry = entries_.find(key);
  return entry == entries_.end() ? 0 : entry->second.revision;
}

void Table::check_limits(const Transaction& transaction) const {
  std::size_t bytes = bytes_;
  for (const auto& put : transaction.puts) {
    if (put.key.empty() || put.key.size() > kMaxKeyBytes || put.value.size() > kMaxValueBytes) {
      fail_invalid("a key of ", put.key.size(), " bytes with a value of ", put.value.size(),
                   " is outside the store's limits of ", kMaxKeyBytes, " and ", kMaxValueBytes);
    }
    bytes += put.key.size() + put.value.size();
  }
  if (bytes > kMaxBytes || entries_.size() + transaction.puts.size() > kMaxKeys) {
    fail_invalid("the store is full: it holds at most ", kMaxKeys, " keys and ", kMaxBytes,
                 " bytes");
  }
}

Outcome Table::commit(const Transaction& transaction) {
  check_limits(transaction);
  for (const auto& guard : transaction.guards) {
    if (revision_of(guard.key) != guard.revision) {
      return {Outcome::Kind::kConflict, revision_of(transaction.guards[0].key)};
    }
  }
  for (const auto& put : transaction.puts) {
    if (put.lease != 0 && !leases_.contains(put.lease)) return {Outcome::Kind::kNoLease};
  }
  ++revision_;
  for (const auto& [key, as_prefix] : transaction.erases) {
    auto entry = entries_.lower_bound(key);
    while (entry != entries_.end() &&
           (as_prefix ? entry->first.starts_with(key) : entry->first == key)) {
      entry = erase(entry);
    }
  }
  for (const auto& put : transaction.puts) {
    if (const auto old = entries_.find(put.key); old != entries_.end()) release(*old);
    entries_[put.key] = {put.value, revision_, put.lease};
    bytes_ += put.key.size() + put.value.size();
    if (put.lease != 0) leases_.at(put.lease).keys.insert(put.key);
    changes_.push_back({put.key, put.value, revision_});
  }
  return {Outcome::Kind::kDone, revision_};
}

void Table::release(const Entries::value_type& entry) {
  bytes_ -= entry.first.size() + entry.second.value.size();
  const auto lease = leases_.find(entry.second.lease);
  if (lease != leases_.end()) lease->second.keys.erase(entry.first);
}

Table::Entries::iterator Table::erase(Entries::iterator entry) {
  release(*entry);
  changes_.push_back({entry->first, std::nullopt, revision_});
  return entries_.erase(entry);
}

Outcome Table::grant(Duration ttl, TimePoint now) {
  if (leases_.size() >= kMaxLeases) fail_invalid("the store holds at most ", kMaxLeases, " leases");
  ttl = std::clamp<Duration>(ttl, 0s, std::chrono::years(1));
  leases_[++last_lease_] = {ttl, now + ttl, {}};
  return {Outcome::Kind::kDone, last_lease_};
}

Outcome Table::refresh(LeaseId lease, TimePoint now) {
  const auto found = leases_.find(lease);
  if (found == leases_.end()) return {Outcome::Kind::kNoLease};
  found->second.end = now + found->second.ttl;
  return {Outcome::Kind::kDone};
}

Outcome Table::revoke(LeaseId lease) {
  const auto ended = leases_.extract(lease);
  if (!ended) return {Outcome::Kind::kNoLease};
  ++revision_;
  for (const auto& key : ended.mapped().keys) erase(entries_.find(key));
  return {Outcome::Kind::kDone};
}

TimePoint Table::expire(TimePoint now) {
  TimePoint next = TimePoint::max();
  std::vector<LeaseId> due;
  for (const auto& [id, lease] : leases_) {
    if (lease.end <= now) {
      due.push_back(id);
    } else {
      next = std::min(next, lease.end);
    }
  }
  for (const LeaseId id : due) revoke(id);
  return next;
}

Update Table::snapshot(const std::string& prefix) const {
  Update update{.is_snapshot = true};
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
    update.changes.push_back({entry->first, entry->second.value, entry->second.revision});
  }
  return update;
}

std::vector<Change> Table::take_changes() { return std::exchange(changes_, {}); }

}  // namespace convoy::store
