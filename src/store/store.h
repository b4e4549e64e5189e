#pragma once

// Keys, compare-and-swap, leases and watches, with etcd's meaning.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace convoy::store {

inline constexpr std::size_t kMaxKeyBytes = 1024;
inline constexpr std::size_t kMaxValueBytes = std::size_t{1} << 20;

/// Grows with every change of the store. A key has that of its last write, or 0 if it is absent.
using Revision = std::int64_t;
/// 0 means no lease.
using LeaseId = std::int64_t;

/// Applied as a whole, if every guarded key still has its revision. No key may be written twice.
struct Transaction {
  struct Guard {
    std::string key;
    Revision revision = 0;
  };
  struct Put {
    std::string key;
    std::string value;
    LeaseId lease = 0;
  };
  struct Erase {
    std::string key;
    bool as_prefix = false;
  };
  std::vector<Guard> guards;
  std::vector<Put> puts;
  std::vector<Erase> erases;
};

struct Outcome {
  enum class Kind : std::uint8_t {
    kDone,      ///< `value` is the new revision, or the lease that was granted.
    kConflict,  ///< A guard failed. `value` is the revision that the first guard's key has.
    kNoLease,   ///< The lease has ended.
    kUnknown,   ///< No answer in time. The request may have taken effect, or may yet.
  };
  Kind kind = Kind::kUnknown;
  std::int64_t value = 0;

  bool operator==(const Outcome&) const = default;
};

struct Change {
  std::string key;
  std::optional<std::string> value;  ///< Absent: the key was erased.
  Revision revision = 0;
};

/// A watch starts with a snapshot, and gets another wherever it could not follow the changes.
struct Update {
  bool is_snapshot = false;
  std::vector<Change> changes;
  /// For a snapshot: the store is known to be the same as before, and to have lost no data.
  bool continues = false;
};

struct Trouble {
  enum class Kind : std::uint8_t {
    kUnreachable,  ///< The client keeps trying.
    kGone,         ///< The embedded store's process has ended. The client keeps trying.
    kRejected,     ///< Wrong credentials or a request over a limit. Trying again is of no use.
  };
  Kind kind;
  std::string reason;
};

/// A store's client. It lives on a Loop, which must not run on once the client is destroyed. Each
/// request is answered once, within a deadline and never inside the call.
class Store {
 public:
  using Done = std::function<void(Outcome)>;
  using Watcher = std::function<void(const Update&)>;
  /// Dropping it ends the watch.
  using Watch = std::shared_ptr<void>;

  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  virtual void commit(const Transaction& transaction, Done done) = 0;

  /// The keys of a lease are erased when it is revoked, or not refreshed for `ttl`.
  virtual void grant(Duration ttl, Done done) = 0;
  virtual void refresh(LeaseId lease, Done done) = 0;
  virtual void revoke(LeaseId lease, Done done) = 0;

  [[nodiscard]] virtual Watch watch(const std::string& prefix, Watcher watcher) = 0;

  void on_trouble(std::function<void(const Trouble&)> listener) { listener_ = std::move(listener); }

 protected:
  void report(const Trouble& trouble) const {
    if (listener_) listener_(trouble);
  }

 private:
  std::function<void(const Trouble&)> listener_;
};

}  // namespace convoy::store
