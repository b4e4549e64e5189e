#pragma once

#include <map>
#include <set>

#include "store/store.h"

namespace convoy::store {

/// The embedded store's keys and leases, as pure code.
class Table {
 public:
  static constexpr std::size_t kMaxKeys = 65536;
  static constexpr std::size_t kMaxLeases = 16384;
  static constexpr std::size_t kMaxBytes = std::size_t{64} << 20;

  /// Revisions and leases count up from `origin`. A store that takes the place of a dead one starts
  /// from a higher origin, so that no number of the old one has a meaning in it.
  explicit Table(std::int64_t origin) : revision_(origin), last_lease_(origin) {}

  /// These throw, and change nothing, where a limit would be passed.
  Outcome commit(const Transaction& transaction);
  Outcome grant(Duration ttl, TimePoint now);

  Outcome refresh(LeaseId lease, TimePoint now);
  Outcome revoke(LeaseId lease);

  /// Ends the leases that are due, and returns when to call this again.
  TimePoint expire(TimePoint now);

  [[nodiscard]] Update snapshot(const std::string& prefix) const;

  /// The changes since the last call.
  std::vector<Change> take_changes();

 private:
  struct Entry {
    std::string value;
    Revision revision;
    LeaseId lease;
  };
  struct Lease {
    Duration ttl;
    TimePoint end;
    std::set<std::string> keys;
  };
  using Entries = std::map<std::string, Entry>;

  [[nodiscard]] Revision revision_of(const std::string& key) const;
  void check_limits(const Transaction& transaction) const;
  void release(const Entries::value_type& entry);
  Entries::iterator erase(Entries::iterator entry);

  Entries entries_;
  std::map<LeaseId, Lease> leases_;
  std::vector<Change> changes_;
  Revision revision_;
  LeaseId last_lease_;
  std::size_t bytes_ = 0;
};

}  // namespace convoy::store
