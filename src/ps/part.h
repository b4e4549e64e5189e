#pragma once

// A server's part of a save: its tables as tensors of a checkpoint. docs/parameter-server.md has
// the format.

#include <map>

#include "checkpoint/directory.h"
#include "ps/table.h"

namespace convoy::ps {

/// Which server of how many.
struct Partition {
  int server = 0;
  int servers = 1;

  bool operator==(const Partition&) const = default;
};

struct Written {
  std::string receipt;
  std::size_t rows = 0;
};

/// Stores all rows, or those that are unsaved. They count as saved from then on, even if it throws.
Written write_tables(const checkpoint::Directory& directory, const checkpoint::Id& id,
                     Partition partition, const std::vector<Table*>& tables, bool only_unsaved);

using TablesByName = std::map<std::string, std::unique_ptr<Table>>;

/// Reads this partition's rows of a save into `tables`, on top of the rows there. The save may be
/// from any number of servers. Throws Damage.
void read_tables(const checkpoint::Directory& directory, const checkpoint::Id& id,
                 Partition partition, Budget& budget, TablesByName& tables);

}  // namespace convoy::ps
