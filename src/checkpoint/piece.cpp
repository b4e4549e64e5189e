#include "checkpoint/piece.h"

#include <algorithm>

#include "base/text.h"

namespace convoy::checkpoint {

std::uint64_t Piece::bytes() const { return volume_of(box.shape) * size_of(dtype); }

std::size_t size_of(const std::string& dtype) {
  static const std::map<std::string, std::size_t> kSizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
  const auto found = kSizes.find(dtype);
  return found == kSizes.end() ? 0 : found->second;
}

std::uint64_t volume_of(const Shape& shape) {
  std::uint64_t volume = 1;
  for (const std::int64_t extent : shape) volume *= static_cast<std::uint64_t>(extent);
  return volume;
}

Box overlap_of(const Box& a, const Box& b) {
  Box both;
  for (std::size_t d = 0; d < a.shape.size(); ++d) {
    const std::int64_t end = std::min(a.offsets[d] + a.shape[d], b.offsets[d] + b.shape[d]);
    both.offsets.push_back(std::max(a.offsets[d], b.offsets[d]));
    both.shape.push_back(std::max<std::int64_t>(end - both.offsets.back(), 0));
  }
  return both;
}

std::string shape_text(const Shape& shape) { return concat('[', join(shape, ", "), ']'); }

void check_sound(const Piece& piece) {
  const std::size_t dimensions = piece.whole.size();
  std::uint64_t bytes = size_of(piece.dtype);
  bool sound = bytes > 0 && dimensions <= kMaxDimensions && piece.begin <= kMaxTensorBytes &&
               piece.box.shape.size() == dimensions && piece.box.offsets.size() == dimensions;
  for (std::size_t d = 0; sound && d < dimensions; ++d) {
    const std::int64_t offset = piece.box.offsets[d];
    const auto extent = static_cast<std::uint64_t>(std::max<std::int64_t>(piece.whole[d], 1));
    sound = offset >= 0 && piece.box.shape[d] >= 0 && offset <= piece.whole[d] &&
            piece.box.shape[d] <= piece.whole[d] - offset && extent <= kMaxTensorBytes / bytes;
    bytes *= extent;
  }
  if (!sound) throw Damage(concat("the tensor '", piece.name, "' has an impossible type or shape"));
}

}  // namespace convoy::checkpoint
