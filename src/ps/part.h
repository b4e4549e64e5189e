#pragma once

// A save's files: tables as tensors of a checkpoint. docs/parameter-server.md has the format.

#include <map>

#include "checkpoint/reading.h"
#include "ps/table.h"

namespace convoy::ps {

/// Which server of how many.
struct Partition {
  int server = 0;
  int servers = 1;

  bool operator==(const Partition&) const = default;
};

/// A table as a file describes it.
struct SavedTable {
  Spec spec;
  std::int64_t steps = 0;
  double declared_lr = 0;
};

/// Rows for a file, one behind the other with their heads, as a table holds them.
struct RawBlock {
  std::size_t table = 0;  ///< An index into the list of tables.
  bool of_candidates = false;
  std::byte* rows = nullptr;
  std::size_t count = 0;
};

/// Stores the file that `label` names, and returns its receipt. Only a server's first file
/// describes the tables that it has no block of.
checkpoint::Manifest write_part(const checkpoint::Directory& directory, checkpoint::Label label,
                                Partition partition, const std::vector<SavedTable>& tables,
                                std::span<const RawBlock> blocks, bool is_first);

/// A block of a stored file. Its functions throw Damage.
class StoredBlock {
 public:
  StoredBlock(const checkpoint::Reading& reading, const Spec& spec, bool of_candidates, int part,
              std::int64_t number);

  [[nodiscard]] bool is_of_candidates() const { return of_candidates_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  /// Returns the checked bytes of "keys", "usage", "weights" or "state".
  [[nodiscard]] Memory fetch(std::string_view field) const;
  /// Adds the rows of this partition to `table`, or replaces them there.
  void load_into(Table& table, Partition partition, Budget& budget) const;

 private:
  const checkpoint::Reading& reading_;
  const Spec& spec_;
  bool of_candidates_;
  std::string prefix_;
  std::size_t size_;
};

/// Calls `visit` for each table of each file of a save, with the table's blocks there. It leaves
/// out the files that have no rows of `partition`. Throws Damage.
void visit_tables(
    const checkpoint::Reading& reading, Partition partition,
    const std::function<void(const SavedTable&, std::span<const StoredBlock>)>& visit);

}  // namespace convoy::ps
