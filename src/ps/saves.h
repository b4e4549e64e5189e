#pragma once

#include <functional>

#include "checkpoint/directory_lock.h"
#include "ps/lineage.h"
#include "ps/server_connections.h"

namespace convoy::ps {

/// A directory of saved tables, as the client that leads a save or a load sees it. From its first
/// save on it holds the directory's claim.
///
/// A save is a checkpoint with files from each server. An incremental one names its *parent*, and a
/// *chain* leads from a full save through those that build on it.
class Saves {
 public:
  /// A load reads at most this many saves, and one damaged save spoils at most this many.
  static constexpr std::size_t kMaxChain = 8;

  Saves(ServerConnections& links, const std::string& url);

  /// A save whose contents are fixed.
  struct Begun {
    checkpoint::Id id;
    Lineage lineage;
    std::size_t chain_length = 1;
    std::int64_t rows = 0;
    std::vector<int> files;  ///< By server.
  };
  /// Has the servers fix their tables as they stand. Once this object has stored a save, it needs
  /// no storage for that. `store` must follow at once.
  Begun begin(std::int64_t step, bool incremental);

  /// Which of the committed saves, the newest first, are to stay.
  using Retention = std::function<std::vector<checkpoint::Id>(std::vector<checkpoint::Id>)>;
  /// Has the servers write the save, and commits it. It uses connections of its own, so any thread
  /// may call it, though not beside `begin`. Throws a lost-peer error if a server has lost the
  /// save.
  void store(const Begun& save, const Retention& retention);

  struct Staged {
    std::int64_t rows = 0;
    std::string unsaved_tables;     ///< Tables that clients have made, but the save lacks.
    std::string undeclared_tables;  ///< Tables that the save has, but no client has made.
  };
  /// Has the servers read a save without changing their tables. Throws Damage. `is_again` means
  /// that they have just loaded this save, so they drop those rows first and need no room for both
  /// copies.
  Staged stage(const checkpoint::Id& id, bool is_again = false);
  void adopt(Adoption adoption);

  /// Passes over those that are damaged.
  std::optional<checkpoint::Id> load_newest();

 private:
  /// Throws for a checkpoint of something else, which must be neither buried nor deleted.
  void check_kind(const checkpoint::Id& id) const;
  void claim();
  /// Returns the stamp of the parent, or "" where a full save is needed or is hardly larger.
  std::string choose_parent(Begun& save);
  void write_and_commit(const Begun& save);
  void prune(const checkpoint::Id& newest, const Retention& retention) const;

  ServerConnections& links_;
  checkpoint::Directory directory_;
  std::optional<checkpoint::DirectoryLock> claim_;
  std::int64_t sequence_ = 0;
  std::optional<Begun> last_;  ///< The last save that this object has stored.
  bool must_be_full_ = false;  ///< The last save that it has begun was not stored.
};

}  // namespace convoy::ps
