#include "checkpoint/manifest.h"

#include <charconv>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/directory.h"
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
    if (!part.checkpoint.empty()) entry["begin"] = piece.begin;
    if (piece.box.shape == piece.whole) continue;
    entry["whole"] = piece.whole;
    entry["offsets"] = piece.box.offsets;
  }
  Json json{{"rank", part.rank},
            {"size", part.size},
            {"header_size", part.header_size},
            {"header_checksum", checksum_text(part.header_checksum)},
            {"pieces", std::move(pieces)}};
  if (part.checkpoint.empty())
    json["own"] = Json::parse(part.own);
  else
    json["checkpoint"] = part.checkpoint;
  return json;
}

Part read_part(const Json& json, int world_size, bool is_shared) {
  Part part{.rank = static_cast<int>(bounded(json, "rank", 0, world_size - 1)),
            .size = static_cast<std::uint64_t>(bounded(json, "size", 0, kMaxTensorBytes)),
            .header_checksum = checksum_in(json.at("header_checksum")),
            .own = is_shared ? "{}" : json_text(json.at("own")),
            .checkpoint = is_shared ? json.at("checkpoint") : ""};
  if (is_shared && !Id::parse(part.checkpoint))
    throw Damage("a shared file is not in a checkpoint's folder");
  part.header_size = static_cast<std::uint64_t>(bounded(json, "header_size", 0, part.size));
  std::uint64_t end = 0;
  for (const Json& entry : json.at("pieces").get_ref<const Json::array_t&>()) {
    if (is_shared) end = bounded(entry, "begin", static_cast<std::int64_t>(end), part.size);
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
  if (is_shared ? part.header_size + end > part.size : part.header_size + end != part.size) {
    throw Damage(concat("the pieces of rank ", part.rank, " do not add up to its file"));
  }
  return part;
}

void find_tensor_names(const Json& node, std::vector<std::string>& names) {
  for (const char* tag : {"tensor", "numpy", "numpy_scalar", "bytes"}) {
    if (node.contains(tag)) return names.push_back(node.at(tag));
  }
  if (!node.is_structured()) return;
  for (const Json& inner : node) find_tensor_names(inner, names);
}

}  // namespace

std::uint64_t Part::piece_bytes() const {
  std::uint64_t total = 0;
  for (const Piece& piece : pieces) total += piece.bytes();
  return total;
}

std::uint64_t Manifest::bytes() const {
  std::uint64_t total = 0;
  for (const Part& part : parts) total += part.size;
  return total;
}

std::string encode_manifest(const Manifest& manifest) {
  Json parts = Json::array();
  for (const Part& part : manifest.parts) parts.push_back(to_json(part));
  Json json{{"format", kFormat},
            {"version", manifest.shared.empty() ? manifest.version : kFormatVersion},
            {"step", manifest.step},
            {"time", manifest.time},
            {"world_size", manifest.world_size},
            {"state", Json::parse(manifest.state)},
            {"position", Json::parse(manifest.position)},
            {"ties", manifest.ties},
            {"parts", std::move(parts)}};
  for (const Part& file : manifest.shared) json["shared"].push_back(to_json(file));
  const std::string rest = json_text(json).substr(1) + '\n';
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
                      .state = json_text(json.at("state")),
                      .position = json_text(json.at("position")),
                      .ties = json.at("ties"),
                      .version = version};
    for (const Json& part : json.at("parts").get_ref<const Json::array_t&>()) {
      manifest.parts.push_back(read_part(part, manifest.world_size, false));
    }
    for (const Json& file : json.value("shared", Json::array_t()))
      manifest.shared.push_back(read_part(file, manifest.world_size, true));
    return manifest;
  });
}

Manifest merge_receipts(std::vector<Manifest> receipts) {
  Manifest whole = std::move(receipts.at(0));
  for (std::size_t rank = 1; rank < receipts.size(); ++rank) {
    whole.ties.merge(receipts[rank].ties);
    for (Part& part : receipts[rank].parts) whole.parts.push_back(std::move(part));
    for (Part& file : receipts[rank].shared) whole.shared.push_back(std::move(file));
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

}  // namespace convoy::checkpoint
