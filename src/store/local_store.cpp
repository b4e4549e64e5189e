#include "store/local_store.h"

#include <algorithm>

#include "base/error.h"

namespace convoy::store {

LocalStore::LocalStore(net::Loop& loop) : loop_(loop), table_(wall_microseconds()), expiry_(loop) {}

Outcome LocalStore::apply(const std::function<Outcome(Table&)>& change) {
  const Outcome outcome = change(table_);
  notify();
  // Only a grant brings the next expiry closer, but checking after any change is just as cheap.
  if (outcome.kind == Outcome::Kind::kDone && outcome.value != 0)
    expiry_.after(0s, [this] { expire(); });
  return outcome;
}

void LocalStore::expire() {
  const TimePoint next = table_.expire(Clock::now());
  notify();
  if (next != TimePoint::max()) expiry_.at(next, [this] { expire(); });
}

void LocalStore::request(const std::function<Outcome(Table&)>& change, Done done) {
  Outcome outcome;
  try {
    outcome = apply(change);
  } catch (const Error& error) {
    loop_.post([this, error] { report({Trouble::Kind::kRejected, error.what()}); });
  }
  loop_.post([outcome, done = std::move(done)] { done(outcome); });
}

void LocalStore::commit(const Transaction& transaction, Done done) {
  request([&](Table& table) { return table.commit(transaction); }, std::move(done));
}

void LocalStore::grant(Duration ttl, Done done) {
  request([&](Table& table) { return table.grant(ttl, Clock::now()); }, std::move(done));
}

void LocalStore::refresh(LeaseId lease, Done done) {
  request([&](Table& table) { return table.refresh(lease, Clock::now()); }, std::move(done));
}

void LocalStore::revoke(LeaseId lease, Done done) {
  request([&](Table& table) { return table.revoke(lease); }, std::move(done));
}

Store::Watch LocalStore::watch(const std::string& prefix, Watcher watcher) {
  auto owned = std::make_shared<Watcher>(std::move(watcher));
  watchers_[prefix].push_back(owned);
  deliver(owned, std::make_shared<const Update>(table_.snapshot(prefix)));
  return owned;
}

void LocalStore::notify() {
  const std::vector<Change> changes = table_.take_changes();
  if (changes.empty()) return;
  for (auto entry = watchers_.begin(); entry != watchers_.end();) {
    const auto update = std::make_shared<Update>();
    std::ranges::copy_if(changes, std::back_inserter(update->changes), [&](const Change& change) {
      return change.key.starts_with(entry->first);
    });
    std::erase_if(entry->second, [](const auto& watcher) { return watcher.expired(); });
    if (!update->changes.empty()) {
      for (const auto& watcher : entry->second) deliver(watcher, update);
    }
    entry = entry->second.empty() ? watchers_.erase(entry) : std::next(entry);
  }
}

void LocalStore::deliver(const std::weak_ptr<Watcher>& watcher,
                         std::shared_ptr<const Update> update) {
  loop_.post([watcher, update = std::move(update)] {
    if (const auto alive = watcher.lock()) (*alive)(*update);
  });
}

}  // namespace convoy::store
