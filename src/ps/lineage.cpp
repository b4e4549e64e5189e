#include "ps/lineage.h"

#include <array>
#include <cstring>

#include "base/error.h"
#include "checkpoint/json.h"

namespace convoy::ps {
namespace {

using checkpoint::Damage;
using checkpoint::Id;
using checkpoint::Json;

constexpr int kTablesFormat = 2;

}  // namespace

/// In the form of any checkpoint's state, which `convoy checkpoint show` reads.
std::string Lineage::encode() const {
  const Json pairs = Json::array({Json::array({kTablesName, kTablesFormat}),
                                  Json::array({"parent", parent ? parent->name() : ""}),
                                  Json::array({"stamp", stamp})});
  return json_text({{"dict", pairs}});
}

bool is_save_of_tables(const checkpoint::Manifest& manifest) {
  return manifest.state.starts_with(concat(R"({"dict":[[")", kTablesName, "\","));
}

Lineage lineage_of(const checkpoint::Directory& directory, const Id& id) {
  const std::string path = fs::join_path(directory.url(), id.name());
  const auto decode = [&](const Json& state) {
    const Json& pairs = state.at("dict");
    if (const auto format = checkpoint::integer_of(pairs.at(0).at(1));
        format < 1 || format > kTablesFormat) {
      fail(ErrorKind::kMismatch, path, " has tables of format ", format,
           ", and this build reads up to ", kTablesFormat, ". Install a later Convoy");
    }
    const std::string parent = pairs.at(1).at(1);
    if (!parent.empty() && !Id::parse(parent)) throw Damage("the name of its parent is malformed");
    return Lineage{pairs.at(2).at(1), Id::parse(parent)};
  };
  try {
    const checkpoint::Manifest manifest = directory.read_manifest(id);
    if (!is_save_of_tables(manifest))
      fail(ErrorKind::kMismatch, path, " is a checkpoint, but not one of tables");
    return checkpoint::read_json(manifest.state, "the state", decode);
  } catch (const Damage& damage) {
    throw Damage(concat(path, ": ", damage.what()));
  }
}

std::vector<Id> chain_of(const checkpoint::Directory& directory, Id id) {
  std::vector<Id> chain;
  for (std::optional next = id; next; next = lineage_of(directory, *next).parent) {
    if (!chain.empty() && *next >= chain.front()) throw Damage("a save builds on a later one");
    chain.insert(chain.begin(), *next);
  }
  return chain;
}

std::optional<Id> save_with_stamp(const checkpoint::Directory& directory,
                                  const std::string& stamp) {
  for (const Id& id : directory.list().committed()) {
    try {
      if (lineage_of(directory, id).stamp == stamp) return id;
    } catch (const Damage&) {  // NOLINT(bugprone-empty-catch): it is of no use to anyone.
    }
  }
  return std::nullopt;
}

std::optional<Id> save_named_by(const checkpoint::Reading& reading) {
  if (std::ranges::count(reading.names(), kTablesName) == 0) return std::nullopt;
  const checkpoint::Piece& piece = reading.about(kTablesName);
  if (piece.dtype != "I64" || piece.whole != checkpoint::Shape{3})
    throw Damage("the name of its tables' save is malformed");
  std::array<std::int64_t, 3> numbers{};
  std::memcpy(numbers.data(), reading.fetch({{kTablesName}})[0].get(), sizeof numbers);
  return Id{numbers[0], numbers[1], numbers[2]};
}

}  // namespace convoy::ps
