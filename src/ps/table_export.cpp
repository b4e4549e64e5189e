#include "ps/table_export.h"

#include "checkpoint/piece_source.h"
#include "ps/lineage.h"
#include "ps/part.h"
#include "ps/sorted_rows.h"

namespace convoy::ps {
namespace {

/// One table's weights as they are after a chain of saves.
struct ChainRows {
  void read(const checkpoint::Directory& saves, const checkpoint::Id& last,
            const std::string& name) {
    const auto add = [&](const SavedTable& table, std::span<const StoredBlock> blocks) {
      names.insert(table.spec.name());
      if (table.spec.name() != name) return;
      if (!spec) rows.emplace(spec.emplace(table.spec).dim() * sizeof(float));
      spec->check_same_rows(table.spec, "in another file it");
      for (const StoredBlock& block : blocks) {
        if (block.is_of_candidates()) continue;
        const Memory keys = block.fetch("keys");
        rows->add({reinterpret_cast<const Key*>(keys.get()), block.size()},
                  block.fetch("weights").get());
      }
    };
    for (const checkpoint::Id& id : chain_of(saves, last))
      visit_tables(checkpoint::Reading(saves, id), {}, add);
  }

  std::optional<SortedRows::Row> next() { return rows ? rows->next() : std::nullopt; }

  std::set<std::string> names;  ///< Of all tables.
  std::optional<Spec> spec;
  std::optional<SortedRows> rows;
};

/// A safetensors file whose tensors lie in scratch files.
class ScratchSource : public checkpoint::PieceSource {
 public:
  struct Tensor {
    std::string dtype;
    checkpoint::Shape shape;
    ScratchFile* file = nullptr;
  };
  using Tensors = std::map<std::string, Tensor>;

  explicit ScratchSource(Tensors tensors)
      : PieceSource(pieces_of(tensors)), tensors_(std::move(tensors)) {}

 private:
  static std::vector<checkpoint::Piece> pieces_of(const Tensors& tensors) {
    std::vector<checkpoint::Piece> pieces;
    for (const auto& [name, tensor] : tensors)
      pieces.push_back({name, tensor.dtype, tensor.shape, checkpoint::Box::all_of(tensor.shape)});
    return pieces;
  }

  std::string_view read_piece(std::size_t index, std::uint64_t offset) override {
    constexpr std::uint64_t kReadBytes = std::uint64_t{4} << 20;
    const checkpoint::Piece& piece = header().pieces[index];
    buffer_.resize(std::min(kReadBytes, piece.bytes() - offset));
    tensors_.at(piece.name).file->read(offset, buffer_);
    return buffer_;
  }

  Tensors tensors_;
  std::string buffer_;
};

}  // namespace

ExportedTable export_table(const checkpoint::Directory& saves, const checkpoint::Id& id,
                           const fs::Location& file, const TableExportOptions& options) {
  ChainRows now;
  now.read(saves, id, options.table);
  if (!now.spec) {
    fail_invalid("the save of step ", id.step, " has no table '", options.table,
                 "', only: ", join(std::vector(now.names.begin(), now.names.end()), ", "));
  }
  const bool is_dense = now.spec->dense_size() > 0;
  const bool has_base = options.since && !is_dense;
  ChainRows before;
  if (has_base) before.read(options.since->first, options.since->second, options.table);
  if (before.spec) now.spec->check_same_rows(*before.spec, "the earlier one");

  ScratchFile keys;
  ScratchFile weights;
  ScratchFile removed;
  std::optional<SortedRows::Row> old = before.next();
  for (std::optional<SortedRows::Row> row = now.next(); row || old;) {
    if (!row || (old && old->key < row->key)) {
      removed.append(&old->key, sizeof(Key));
      old = before.next();
      continue;
    }
    const bool was_there = old && old->key == row->key;
    if (!was_there || old->bytes != row->bytes) {
      keys.append(&row->key, sizeof(Key));
      weights.append(row->bytes.data(), row->bytes.size());
    }
    if (was_there) old = before.next();
    row = now.next();
  }

  const ExportedTable exported{keys.size() / sizeof(Key), removed.size() / sizeof(Key)};
  const auto extent = [](std::uint64_t count) { return static_cast<std::int64_t>(count); };
  ScratchSource::Tensors tensors;
  if (is_dense) {
    if (weights.size() < now.spec->dense_size() * sizeof(float))
      throw checkpoint::Damage(
          concat("a part of the dense table '", options.table, "' is missing"));
    tensors["weights"] = {"F32", {extent(now.spec->dense_size())}, &weights};
  } else {
    tensors["keys"] = {"I64", {extent(exported.rows)}, &keys};
    tensors["weights"] = {"F32", {extent(exported.rows), extent(now.spec->dim())}, &weights};
  }
  if (has_base) tensors["removed"] = {"I64", {extent(exported.removed)}, &removed};
  ScratchSource source(std::move(tensors));
  file.storage->write(file.path, source);
  return exported;
}

}  // namespace convoy::ps
