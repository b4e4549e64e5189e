#include "ps/part.h"

#include "checkpoint/contents.h"
#include "checkpoint/json.h"
#include "checkpoint/reading.h"

namespace convoy::ps {
namespace {

using checkpoint::Damage;
using checkpoint::Json;

/// A load holds one block at a time.
constexpr std::size_t kBlockBytes = std::size_t{64} << 20;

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

std::string tensor_name(const Spec& spec, bool of_candidates, int server, std::int64_t block,
                        const Field& field) {
  return concat(spec.name(), of_candidates ? ":candidates:" : ":rows:", server, ':', block, ':',
                field.name);
}

std::byte* bytes_at(float* row, const Field& field) {
  return reinterpret_cast<std::byte*>(&head_of(row)) + field.offset;
}

class TableContents : public checkpoint::Contents {
 public:
  /// Returns the number of blocks.
  std::int64_t add(Table& table, bool of_candidates, int server, bool only_unsaved) {
    const Rows& rows = of_candidates ? table.candidates : table.rows;
    const auto picks = only_unsaved ? std::make_shared<std::vector<std::uint32_t>>() : nullptr;
    for (std::size_t number = 0; number < rows.size(); ++number) {
      RowHead& head = head_of(rows.at(number));
      if (head.is_unsaved == 0) continue;
      head.is_unsaved = 0;
      if (picks) picks->push_back(number);
    }
    const std::size_t total = picks ? picks->size() : rows.size();
    if (!of_candidates) rows_written += total;
    const std::size_t most = kBlockBytes / (sizeof(RowHead) + table.spec().width() * sizeof(float));
    std::int64_t blocks = 0;
    for (std::size_t first = 0; first < total; first += most, ++blocks) {
      for (const Field& field : fields_of(table.spec(), of_candidates)) {
        const checkpoint::Shape shape = field.shape(std::min(most, total - first));
        tensors.push_back({tensor_name(table.spec(), of_candidates, server, blocks, field),
                           field.dtype, shape, checkpoint::Box::all_of(shape),
                           checkpoint::Sharing::kOwn});
        origins_.push_back({&rows, picks, first, field});
      }
    }
    return blocks;
  }

  void copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows,
            std::byte* out) override {
    const Origin& origin = origins_[tensor];
    const std::size_t bytes = origin.field.bytes();
    for (std::int64_t i = 0; i < rows; ++i) {
      const std::size_t at = origin.first + first_row + i;
      float* row = origin.rows->at(origin.picks ? (*origin.picks)[at] : at);
      std::memcpy(out + i * bytes, bytes_at(row, origin.field), bytes);
    }
  }

  std::size_t rows_written = 0;

 private:
  struct Origin {
    const Rows* rows;
    std::shared_ptr<std::vector<std::uint32_t>> picks;
    std::size_t first;
    Field field;
  };
  std::vector<Origin> origins_;
};

struct BlockReader {
  const checkpoint::Reading& reading;
  Partition partition;
  Budget& budget;

  void read(Table& table, bool of_candidates, int server, std::int64_t block) const {
    const Spec& spec = table.spec();
    std::vector<float*> targets;
    for (const Field& field : fields_of(spec, of_candidates)) {
      const std::string name = tensor_name(spec, of_candidates, server, block, field);
      const checkpoint::Piece& piece = reading.about(name);
      const bool is_keys = field.offset == 0;
      const std::size_t count = is_keys ? checkpoint::volume_of(piece.whole) : targets.size();
      if (piece.dtype != field.dtype || piece.whole != field.shape(count))
        throw Damage(concat("the tensor '", name, "' does not fit its table"));
      // One at a time, since the fields of a block lie far apart in the file.
      const Memory data = reading.fetch({{name}})[0];
      if (is_keys) {
        targets = place(of_candidates ? table.candidates : table.rows, spec,
                        {reinterpret_cast<const Key*>(data.get()), count});
        continue;
      }
      const std::size_t bytes = field.bytes();
      for (std::size_t i = 0; i < count; ++i) {
        if (targets[i] != nullptr)
          std::memcpy(bytes_at(targets[i], field), data.get() + i * bytes, bytes);
      }
    }
  }

  /// The row for each key, or null where that is another server's.
  [[nodiscard]] std::vector<float*> place(Rows& rows, const Spec& spec, Keys keys) const {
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
};

}  // namespace

Written write_tables(const checkpoint::Directory& directory, const checkpoint::Id& id,
                     Partition partition, const std::vector<Table*>& tables, bool only_unsaved) {
  const auto contents = std::make_shared<TableContents>();
  Json listed = Json::array();
  for (Table* table : tables) {
    table->unsaved = 0;
    listed.push_back({{"spec", Json::parse(table->spec().encode())},
                      {"steps", table->steps},
                      {"declared_lr", table->declared_lr},
                      {"rows", contents->add(*table, false, partition.server, only_unsaved)},
                      {"candidates", contents->add(*table, true, partition.server, only_unsaved)}});
  }
  const checkpoint::Label label{.id = id,
                                .rank = partition.server,
                                .world_size = partition.servers,
                                .time = wall_microseconds(),
                                .values = {.own = checkpoint::text_of({{"tables", listed}})}};
  return {encode_manifest(write_live_part(directory, label, contents)), contents->rows_written};
}

void read_tables(const checkpoint::Directory& directory, const checkpoint::Id& id,
                 Partition partition, Budget& budget, TablesByName& tables) {
  const checkpoint::Reading reading(directory, id);
  const BlockReader blocks{reading, partition, budget};
  for (const checkpoint::Part& part : reading.manifest().parts) {
    if (reading.manifest().world_size == partition.servers && part.rank != partition.server)
      continue;
    checkpoint::read_json(part.own, "a part's list of tables", [&](const Json& own) {
      for (const Json& entry : own.at("tables")) {
        const Spec spec = Spec::decode(checkpoint::text_of(entry.at("spec")));
        std::unique_ptr<Table>& table = tables[spec.name()];
        if (!table) table = std::make_unique<Table>(spec, budget);
        table->redeclare(spec);
        table->declared_lr = entry.at("declared_lr");
        table->steps = std::max(table->steps, checkpoint::integer_of(entry.at("steps")));
        for (const bool of_candidates : {false, true}) {
          const auto count =
              checkpoint::integer_of(entry.at(of_candidates ? "candidates" : "rows"));
          for (std::int64_t block = 0; block < count; ++block)
            blocks.read(*table, of_candidates, part.rank, block);
        }
      }
    });
  }
}

}  // namespace convoy::ps
