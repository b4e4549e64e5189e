#include "ps/part.h"

#include "checkpoint/contents.h"
#include "checkpoint/json.h"

namespace convoy::ps {
namespace {

using checkpoint::Damage;
using checkpoint::Json;

/// A stretch of each row, as a tensor.
struct Field {
  const char* name;
  const char* dtype;
  std::size_t offset;  ///< In bytes, from the row's head.
  std::size_t elements;

  [[nodiscard]] std::size_t bytes() const { return elements * checkpoint::size_of(dtype); }
  [[nodiscard]] checkpoint::Shape shape(std::size_t rows) const {
    return {static_cast<std::int64_t>(rows), static_cast<std::int64_t>(elements)};
  }
};

std::vector<Field> fields_of(const Spec& spec, bool of_candidates) {
  std::vector<Field> fields{{"keys", "I64", 0, 1}, {"usage", "I16", sizeof(Key), 2}};
  if (of_candidates) return fields;
  fields.push_back({"weights", "F32", sizeof(RowHead), spec.dim()});
  if (const std::size_t state = spec.width(Columns::kState); state > 0)
    fields.push_back({"state", "F32", sizeof(RowHead) + spec.dim() * sizeof(float), state});
  return fields;
}

std::string prefix_of(const Spec& spec, bool of_candidates, int part, std::int64_t block) {
  return concat(spec.name(), of_candidates ? ":candidates:" : ":rows:", part, ':', block, ':');
}

const char* count_name(bool of_candidates) { return of_candidates ? "candidates" : "rows"; }

class BlockContents : public checkpoint::Contents {
 public:
  void add(const Spec& spec, const RawBlock& block, int part, std::int64_t number) {
    const std::size_t floats = block.of_candidates ? 0 : spec.width();
    const std::size_t stride = sizeof(RowHead) + floats * sizeof(float);
    for (std::size_t i = 0; i < block.count; ++i)
      reinterpret_cast<RowHead*>(block.rows + i * stride)->generation = 0;
    for (const Field& field : fields_of(spec, block.of_candidates)) {
      const checkpoint::Shape shape = field.shape(block.count);
      tensors.push_back({prefix_of(spec, block.of_candidates, part, number) + field.name,
                         field.dtype, shape, checkpoint::Box::all_of(shape),
                         checkpoint::Sharing::kOwn});
      origins_.push_back({block.rows + field.offset, stride, field.bytes()});
    }
  }

  void copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows,
            std::byte* out) override {
    const auto [start, stride, bytes] = origins_[tensor];
    for (std::int64_t i = 0; i < rows; ++i)
      std::memcpy(out + i * bytes, start + (first_row + i) * stride, bytes);
  }

 private:
  struct Origin {
    const std::byte* start;
    std::size_t stride;
    std::size_t bytes;
  };
  std::vector<Origin> origins_;
};

/// Returns the row for each key, or null where that is another server's.
std::vector<float*> place_rows(Rows& rows, const Spec& spec, Keys keys, Partition partition,
                               Budget& budget) {
  const auto is_own = [&](Key key) {
    return std::cmp_equal(server_of(key, partition.servers), partition.server);
  };
  std::vector<float*> targets;
  rows.find(keys, targets);
  std::size_t missing = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (targets[i] == nullptr && is_own(keys[i])) ++missing;
  }
  budget.require(rows.bytes_for(missing, spec.name()), spec.name());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (targets[i] == nullptr && is_own(keys[i])) targets[i] = rows.add(keys[i]);
  }
  rows.settle();
  return targets;
}

}  // namespace

checkpoint::Manifest write_part(const checkpoint::Directory& directory, checkpoint::Label label,
                                Partition partition, const std::vector<SavedTable>& tables,
                                std::span<const RawBlock> blocks, bool is_first) {
  std::map<std::size_t, Json> entries;
  const auto entry_of = [&](std::size_t table) -> Json& {
    if (entries.contains(table)) return entries[table];
    return entries[table] = {{"spec", Json::parse(tables[table].spec.encode())},
                             {"steps", tables[table].steps},
                             {"declared_lr", tables[table].declared_lr},
                             {"rows", 0},
                             {"candidates", 0}};
  };
  for (std::size_t table = 0; is_first && table < tables.size(); ++table) entry_of(table);
  const auto contents = std::make_shared<BlockContents>();
  for (const RawBlock& block : blocks) {
    Json& count = entry_of(block.table)[count_name(block.of_candidates)];
    contents->add(tables[block.table].spec, block, label.rank, count);
    count = count.get<std::int64_t>() + 1;
  }
  Json listed = Json::array();
  for (auto& [table, entry] : entries) listed.push_back(std::move(entry));
  label.values.own =
      json_text({{"tables", listed}, {"server", partition.server}, {"servers", partition.servers}});
  return write_live_part(directory, label, contents);
}

StoredBlock::StoredBlock(const checkpoint::Reading& reading, const Spec& spec, bool of_candidates,
                         int part, std::int64_t number)
    : reading_(reading),
      spec_(spec),
      of_candidates_(of_candidates),
      prefix_(prefix_of(spec, of_candidates, part, number)),
      size_(checkpoint::volume_of(reading.about(prefix_ + "keys").whole)) {
  for (const Field& field : fields_of(spec, of_candidates)) {
    const checkpoint::Piece& piece = reading.about(prefix_ + field.name);
    if (piece.dtype != field.dtype || piece.whole != field.shape(size_))
      throw Damage(concat("the tensor '", prefix_, field.name, "' does not fit its table"));
  }
}

Memory StoredBlock::fetch(std::string_view field) const {
  return reading_.fetch({{concat(prefix_, field)}})[0];
}

void StoredBlock::load_into(Table& table, Partition partition, Budget& budget) const {
  std::vector<float*> targets;
  for (const Field& field : fields_of(spec_, of_candidates_)) {
    const Memory data = fetch(field.name);
    if (field.offset == 0) {
      targets = place_rows(of_candidates_ ? table.candidates : table.rows, spec_,
                           {reinterpret_cast<const Key*>(data.get()), size_}, partition, budget);
      continue;
    }
    const std::size_t bytes = field.bytes();
    for (std::size_t i = 0; i < size_; ++i) {
      if (targets[i] == nullptr) continue;
      RowHead& head = head_of(targets[i]);
      std::memcpy(reinterpret_cast<std::byte*>(&head) + field.offset, data.get() + i * bytes,
                  bytes);
      head.generation = head.is_unsaved = 0;  // The counts of saved rows depend on these.
    }
  }
}

void visit_tables(
    const checkpoint::Reading& reading, Partition partition,
    const std::function<void(const SavedTable&, std::span<const StoredBlock>)>& visit) {
  for (const checkpoint::Part& part : reading.manifest().parts) {
    checkpoint::read_json(part.own, "a part's list of tables", [&](const Json& own) {
      // In format 1, each server has written one part.
      const Partition writer{own.value("server", part.rank),
                             own.value("servers", reading.manifest().world_size)};
      if (writer.servers == partition.servers && writer != partition) return;
      for (const Json& entry : own.at("tables")) {
        const SavedTable table{Spec::decode(json_text(entry.at("spec"))),
                               checkpoint::integer_of(entry.at("steps")), entry.at("declared_lr")};
        std::vector<StoredBlock> blocks;
        for (const bool of_candidates : {false, true}) {
          const auto count = checkpoint::integer_of(entry.at(count_name(of_candidates)));
          for (std::int64_t block = 0; block < count; ++block)
            blocks.emplace_back(reading, table.spec, of_candidates, part.rank, block);
        }
        visit(table, blocks);
      }
    });
  }
}

}  // namespace convoy::ps
