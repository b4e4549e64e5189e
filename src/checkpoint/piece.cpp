#include "checkpoint/piece.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/text.h"

namespace convoy::checkpoint {

namespace {

constexpr std::string_view kBoxMark = "@box";

/// The element sizes of torch's types that safetensors has no name for.
const std::map<std::string, std::size_t>& other_types() {
  static const std::map<std::string, std::size_t> kSizes{
      {"C128", 16}, {"C32", 4},    {"BC32", 4},    {"F8_E8M0", 1}, {"F4_X2", 1},
      {"BITS8", 1}, {"BITS16", 2}, {"BITS1X8", 1}, {"BITS2X4", 1}, {"BITS4X2", 1}};
  return kSizes;
}

}  // namespace

std::uint64_t Piece::bytes() const { return volume_of(box.shape) * size_of(dtype); }

std::size_t size_of(const std::string& dtype) {
  static const std::map<std::string, std::size_t> kSizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1},     {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},         {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8},     {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}};
  if (const auto found = kSizes.find(dtype); found != kSizes.end()) return found->second;
  return is_safetensors_type(dtype) ? 0 : other_types().at(dtype);
}

bool is_safetensors_type(const std::string& dtype) { return !other_types().contains(dtype); }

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

bool tile(std::vector<Box> boxes, const Shape& whole) {
  std::erase_if(boxes, [](const Box& box) { return volume_of(box.shape) == 0; });
  std::uint64_t covered = 0;
  for (const Box& box : boxes) {
    covered += volume_of(box.shape);
    if (covered > volume_of(whole)) return false;
  }
  if (covered < volume_of(whole)) return false;
  if (boxes.size() < 2) return true;

  // The sizes add up, so there is a gap only if two boxes overlap. Sorted along the dimension with
  // the most cuts, each box need be compared only with the few that begin before it ends.
  std::size_t along = 0;
  std::size_t most_cuts = 0;
  for (std::size_t d = 0; d < whole.size(); ++d) {
    std::set<std::int64_t> cuts;
    for (const Box& box : boxes) cuts.insert(box.offsets[d]);
    if (cuts.size() > most_cuts) std::tie(along, most_cuts) = std::pair(d, cuts.size());
  }
  std::ranges::sort(boxes, {}, [&](const Box& box) { return box.offsets[along]; });
  for (auto box = boxes.begin(); box != boxes.end(); ++box) {
    const std::int64_t end = box->offsets[along] + box->shape[along];
    for (auto next = box + 1; next != boxes.end() && next->offsets[along] < end; ++next) {
      if (volume_of(overlap_of(*box, *next).shape) > 0) return false;
    }
  }
  return true;
}

std::string box_name(const std::string& tensor, std::size_t index) {
  return index == 0 ? tensor : concat(tensor, kBoxMark, index);
}

std::string tensor_name_of(std::string piece) {
  const std::size_t mark = piece.find(kBoxMark);
  return mark == std::string::npos ? piece : piece.erase(mark, piece.find('@', mark + 1) - mark);
}

bool is_further_box(const std::string& piece) { return piece.find(kBoxMark) != std::string::npos; }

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
