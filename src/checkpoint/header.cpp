#include "checkpoint/header.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kAlignment = 64;
constexpr const char* kMetadata = "__metadata__";
constexpr const char* kBoxes = "convoy.boxes";
constexpr const char* kTies = "convoy.ties";
constexpr const char* kTypes = "convoy.types";

/// Metadata is text, so structured values are JSON inside JSON.
Json inner_json(const Json& header, const char* key) {
  if (!header.contains(kMetadata) || !header.at(kMetadata).contains(key)) return Json::object();
  return read_json(header.at(kMetadata).at(key).get<std::string>(), key,
                   [](Json value) { return value; });
}

Piece read_piece(const std::string& name, const Json& entry, const Json& boxes, const Json& types) {
  Piece piece{.name = name, .dtype = entry.at("dtype"), .whole = shape_of(entry.at("shape"))};
  if (types.contains(name) && !piece.whole.empty()) {
    piece.dtype = types.at(name);
    piece.whole.pop_back();
  }
  piece.box = Box::all_of(piece.whole);
  if (boxes.contains(name)) {
    piece.whole = shape_of(boxes.at(name).at("whole"));
    piece.box.offsets = shape_of(boxes.at(name).at("offsets"));
  }
  piece.begin = static_cast<std::uint64_t>(integer_of(entry.at("data_offsets").at(0)));
  check_sound(piece);
  if (std::cmp_not_equal(integer_of(entry.at("data_offsets").at(1)), piece.begin + piece.bytes())) {
    throw Damage(concat("the tensor '", name, "' has not the size that its shape needs"));
  }
  return piece;
}

void pack(std::vector<Piece>& pieces) {
  std::ranges::stable_sort(pieces, std::greater(), [](const Piece& p) { return size_of(p.dtype); });
  std::uint64_t end = 0;
  for (Piece& piece : pieces) piece.begin = std::exchange(end, end + piece.bytes());
}

std::string encode_header(const std::vector<Piece>& packed, const Ties& ties) {
  Json header{{kMetadata, {{"format", "pt"}}}};
  Json boxes;
  Json types;
  for (const Piece& piece : packed) {
    Json& entry =
        header[piece.name] = {{"dtype", piece.dtype},
                              {"shape", piece.box.shape},
                              {"data_offsets", {piece.begin, piece.begin + piece.bytes()}}};
    if (!is_safetensors_type(piece.dtype)) {  // Other readers see each element as a row of bytes.
      types[piece.name] = piece.dtype;
      entry["dtype"] = "U8";
      entry["shape"].push_back(size_of(piece.dtype));
    }
    if (piece.box.shape == piece.whole) continue;
    boxes[piece.name] = {{"whole", piece.whole}, {"offsets", piece.box.offsets}};
  }
  if (!boxes.is_null()) header[kMetadata][kBoxes] = json_text(boxes);
  if (!types.is_null()) header[kMetadata][kTypes] = json_text(types);
  if (!ties.empty()) header[kMetadata][kTies] = json_text(ties);

  std::string bytes = std::string(kLengthBytes, '\0') + json_text(header);
  bytes.resize((bytes.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const std::uint64_t length = bytes.size() - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    fail_invalid("a rank has ", packed.size(), " tensors, more than a safetensors header can name");
  }
  std::memcpy(bytes.data(), &length, kLengthBytes);
  return bytes;
}

}  // namespace

std::size_t Header::piece_at(std::uint64_t offset) const {
  return std::ranges::upper_bound(pieces, offset - size, {}, &Piece::begin) - pieces.begin() - 1;
}

std::string pack_and_encode(Header& header) {
  pack(header.pieces);
  std::string bytes = encode_header(header.pieces, header.ties);
  header.size = bytes.size();
  return bytes;
}

Header decode_header(std::string_view file) {
  std::uint64_t length = 0;
  if (file.size() >= kLengthBytes) std::memcpy(&length, file.data(), kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes || length > file.size() - kLengthBytes) {
    throw Damage("the header is cut short, or claims an impossible length");
  }
  return read_json(file.substr(kLengthBytes, length), "the header", [&](const Json& json) {
    Header header{.ties = inner_json(json, kTies), .size = kLengthBytes + length};
    const Json boxes = inner_json(json, kBoxes);
    const Json types = inner_json(json, kTypes);
    for (const auto& [name, entry] : json.get_ref<const Json::object_t&>()) {
      if (name != kMetadata) header.pieces.push_back(read_piece(name, entry, boxes, types));
    }
    std::ranges::stable_sort(header.pieces, {},
                             [](const Piece& p) { return std::pair(p.begin, p.bytes()); });
    std::uint64_t end = 0;
    for (const Piece& piece : header.pieces) {
      if (piece.begin != std::exchange(end, end + piece.bytes())) {
        throw Damage(concat("the tensor '", piece.name, "' does not begin where the last ends"));
      }
    }
    return header;
  });
}

}  // namespace convoy::checkpoint
