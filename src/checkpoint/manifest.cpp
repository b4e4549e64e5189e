#include "checkpoint/manifest.h"

#include <charconv>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {
namespace {

constexpr std::string_view kFormat = "convoy-checkpoint";

/// A manifest begins with the checksum of all that follows it.
std::string seal_of(std::string_view rest) {
  return concat(R"({"checksum":")", checksum_text(checksum_of(rest)), "\",");
}

std::uint64_t checksum_in(const Json& value) {
  const auto& text = value.get_ref<const std::string&>();
  std::uint64_t checksum = 0;
  std::from_chars(text.data(), text.data() + text.size(), checksum, 16);
  return checksum;
}

std::int64_t bounded(const Json& object, const char* key, std::int64_t low, std::uint64_t high) {
  const std::int64_t value = integer_of(object.at(key));
  if (value < low || std::cmp_greater(value, high)) {
    throw Damage(concat("the manifest has the impossible ", key, ' ', value));
  }
  return value;
}

Json to_json(const Part& part) {
  Json pieces = Json::array();
  for (const Piece& piece : part.pieces) {
    Json& entry = pieces.emplace_back(Json{{"name", piece.name},
                                           {"dtype", piece.dtype},
                                           {"shape", piece.box.shape},
                                           {"checksum", checksum_text(piece.checksum)}});
    if (!piece.is_finite) entry["finite"] = false;
    if (piece.box.shape == piece.whole) continue;
    entry["whole"] = piece.whole;
    entry["offsets"] = piece.box.offsets;
  }
  return {{"rank", part.rank},
          {"size", part.size},
          {"header_size", part.header_size},
          {"header_checksum", checksum_text(part.header_checksum)},
          {"own", Json::parse(part.own)},
          {"pieces", std::move(pieces)}};
}

Part read_part(const Json& json, int world_size) {
  Part part{.rank = static_cast<int>(bounded(json, "rank", 0, world_size - 1)),
            .size = static_cast<std::uint64_t>(bounded(json, "size", 0, kMaxTensorBytes)),
            .header_checksum = checksum_in(json.at("header_checksum")),
            .own = text_of(json.at("own"))};
  part.header_size = static_cast<std::uint64_t>(bounded(json, "header_size", 0, part.size));
  std::uint64_t end = 0;
  for (const Json& entry : json.at("pieces").get_ref<const Json::array_t&>()) {
    Piece piece{.name = entry.at("name"),
                .dtype = entry.at("dtype"),
                .whole = shape_of(entry.at("shape")),
                .begin = end,
                .checksum = checksum_in(entry.at("checksum")),
                .is_finite = entry.value("finite", true)};
    piece.box = Box::all_of(piece.whole);
    if (entry.contains("whole")) {
      piece.whole = shape_of(entry.at("whole"));
      piece.box.offsets = shape_of(entry.at("offsets"));
    }
    check_sound(piece);
    if ((part.header_size + end) % size_of(piece.dtype) != 0) {
      throw Damage(concat("the tensor '", piece.name, "' is not aligned"));
    }
    end += piece.bytes();
    part.pieces.push_back(std::move(piece));
  }
  if (part.header_size + end != part.size) {
    throw Damage(concat("the pieces of rank ", part.rank, " do not add up to its file"));
  }
  return part;
}

/// The pairs of a dict of any kind, or null.
const Json* pairs_of(const Json& node) {
  for (const char* kind : {"dict", "ordered_dict"}) {
    if (node.contains(kind)) return &node.at(kind);
  }
  return nullptr;
}

/// Every dict that holds tensors, by its path.
void find_tensor_dicts(const Json& node, const std::string& path,
                       std::map<std::string, const Json*>& found) {
  const Json* pairs = pairs_of(node);
  // Such a dict holds the parts of one tensor, as of a sparse one.
  if (pairs == nullptr || node.value("kind", "").ends_with("_tensor")) return;
  for (const Json& pair : *pairs) {
    if (!pair.at(0).is_string()) continue;
    if (pair.at(1).contains("tensor")) found.emplace(path, pairs);
    const auto& key = pair.at(0).get_ref<const std::string&>();
    find_tensor_dicts(pair.at(1), path.empty() ? key : concat(path, '.', key), found);
  }
}

void find_tensor_names(const Json& node, std::vector<std::string>& names) {
  for (const char* tag : {"tensor", "numpy", "numpy_scalar", "bytes"}) {
    if (node.contains(tag)) return names.push_back(node.at(tag));
  }
  if (!node.is_structured()) return;
  for (const Json& inner : node) find_tensor_names(inner, names);
}

}  // namespace

std::uint64_t Manifest::bytes() const {
  std::uint64_t total = 0;
  for (const Part& part : parts) total += part.size;
  return total;
}

std::string encode_manifest(const Manifest& manifest) {
  Json parts = Json::array();
  for (const Part& part : manifest.parts) parts.push_back(to_json(part));
  const Json json{{"format", kFormat},
                  {"version", manifest.version},
                  {"step", manifest.step},
                  {"time", manifest.time},
                  {"world_size", manifest.world_size},
                  {"state", Json::parse(manifest.state)},
                  {"position", Json::parse(manifest.position)},
                  {"ties", manifest.ties},
                  {"parts", std::move(parts)}};
  const std::string rest = text_of(json).substr(1) + '\n';
  std::string text = seal_of(rest) + rest;
  if (text.size() > kMaxManifestBytes) {
    fail_invalid("the manifest would have ", text.size(), " bytes, and the limit is ",
                 kMaxManifestBytes, ". Keep long lists of numbers in tensors");
  }
  return text;
}

Manifest decode_manifest(std::string_view text) {
  const std::size_t seal_size = seal_of("").size();
  if (text.size() < seal_size || !text.starts_with(seal_of(text.substr(seal_size)))) {
    throw Damage("the manifest does not match its own checksum");
  }
  return read_json(text, "the manifest", [](const Json& json) {
    if (json.at("format") != kFormat) throw Damage("the manifest is not one of Convoy's");
    const auto version = static_cast<int>(bounded(json, "version", 1, INT32_MAX));
    if (version > kFormatVersion) {
      fail(ErrorKind::kMismatch, "the checkpoint has format ", version,
           ", and this Convoy reads up to ", kFormatVersion, ". Upgrade Convoy");
    }
    Manifest manifest{.step = bounded(json, "step", 0, INT64_MAX),
                      .time = bounded(json, "time", 0, INT64_MAX),
                      .world_size = static_cast<int>(bounded(json, "world_size", 1, kMaxParts)),
                      .state = text_of(json.at("state")),
                      .position = text_of(json.at("position")),
                      .ties = json.at("ties"),
                      .version = version};
    for (const Json& part : json.at("parts").get_ref<const Json::array_t&>()) {
      manifest.parts.push_back(read_part(part, manifest.world_size));
    }
    return manifest;
  });
}

Manifest merge_receipts(std::vector<Manifest> receipts) {
  Manifest whole = std::move(receipts.at(0));
  for (std::size_t rank = 1; rank < receipts.size(); ++rank) {
    whole.ties.merge(receipts[rank].ties);
    for (Part& part : receipts[rank].parts) whole.parts.push_back(std::move(part));
  }
  return whole;
}

std::vector<std::string> tensors_named_in(const std::string& node) {
  return read_json(node, "the state", [](const Json& json) {
    std::vector<std::string> names;
    find_tensor_names(json, names);
    return names;
  });
}

ModelEntries entries_under(const std::string& state, const std::string& path) {
  return read_json(state, "the state", [&](const Json& json) {
    std::map<std::string, const Json*> dicts;
    find_tensor_dicts(json, "", dicts);
    auto chosen = dicts.find(path.empty() ? "model" : path);
    if (chosen == dicts.end() && path.empty() && dicts.size() == 1) chosen = dicts.begin();
    if (chosen == dicts.end()) {
      std::vector<std::string> paths;
      paths.reserve(dicts.size());
      for (const auto& [known, pairs] : dicts) paths.push_back(concat('\'', known, '\''));
      fail_invalid("the checkpoint has no model named '", path.empty() ? "model" : path, "'. ",
                   paths.empty() ? "It holds none" : "Give --key, one of " + join(paths, ", "));
    }
    ModelEntries entries;
    for (const Json& pair : *chosen->second) {
      if (pair.at(0).is_string() && pair.at(1).contains("tensor"))
        entries.tensors.emplace_back(pair.at(0), pair.at(1).at("tensor"));
      else
        entries.others.push_back(text_of(pair.at(0)));
    }
    return entries;
  });
}

}  // namespace convoy::checkpoint
