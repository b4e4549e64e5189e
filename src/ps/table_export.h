#pragma once

#include "checkpoint/directory.h"

namespace convoy::ps {

struct TableExportOptions {
  std::string table;
  /// An earlier save. The file then has only the rows whose weights differ from that save's.
  std::optional<std::pair<checkpoint::Directory, checkpoint::Id>> since;
};

struct ExportedTable {
  std::uint64_t rows = 0;
  std::uint64_t removed = 0;
};

/// Writes one table of a save as a safetensors file. It has `keys` in rising order and their
/// `weights`, and with `since` the `removed` keys. A dense table is one vector of `weights`.
///
/// The rows are sorted through temporary files, so the memory does not grow with the table. Throws
/// Damage.
ExportedTable export_table(const checkpoint::Directory& saves, const checkpoint::Id& id,
                           const fs::Location& file, const TableExportOptions& options);

}  // namespace convoy::ps
