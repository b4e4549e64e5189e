#pragma once

#include <functional>

#include "ps/lineage.h"
#include "ps/server_connections.h"

namespace convoy::ps {

/// A directory of saved tables, as the client that leads a save or a load sees it.
///
/// A save is a checkpoint with a part from each server. An incremental one names its *parent*, and
/// a *chain* leads from a full save through those that build on it.
class Saves {
 public:
  /// A load reads at most this many saves, and one damaged save spoils at most this many.
  static constexpr std::size_t kMaxChain = 8;

  Saves(ServerConnections& links, const std::string& url);

  struct Saved {
    checkpoint::Id id;
    std::int64_t rows = 0;
  };
  /// Which of the committed saves, the newest first, are to stay.
  using Retention = std::function<std::vector<checkpoint::Id>(std::vector<checkpoint::Id>)>;
  Saved save(std::int64_t step, bool incremental, const Retention& retention);

  struct Staged {
    std::int64_t rows = 0;
    std::string unsaved_tables;     ///< Tables that clients have made, but the save lacks.
    std::string undeclared_tables;  ///< Tables that the save has, but no client has made.
  };
  /// Has the servers read a save without changing their tables. Throws Damage. `is_again` means
  /// that they have just loaded this save, so they drop those rows first and need no room for both
  /// copies.
  Staged stage(const checkpoint::Id& id, bool is_again = false);
  void adopt(bool wanted = true);

  /// Passes over those that are damaged.
  std::optional<checkpoint::Id> load_newest();

 private:
  /// Throws for a checkpoint of something else, which must be neither buried nor deleted.
  void check_kind(const checkpoint::Id& id) const;
  std::optional<checkpoint::Id> choose_parent(const checkpoint::Listing& listing);
  void prune(const checkpoint::Id& newest, const Retention& retention) const;

  ServerConnections& links_;
  checkpoint::Directory directory_;
};

}  // namespace convoy::ps
