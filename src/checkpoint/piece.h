#pragma once

// A checkpoint has one *part* for each rank that wrote it: a safetensors file. A part holds
// *pieces*, each a box (a rectangular slice) of a named tensor. Most pieces are a whole tensor.

#include <convoy/error.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace convoy::checkpoint {

inline constexpr std::size_t kMaxDimensions = 64;
inline constexpr std::uint64_t kMaxTensorBytes = std::uint64_t{1} << 48;

using Shape = std::vector<std::int64_t>;

struct Box {
  Shape offsets;
  Shape shape;

  static Box all_of(const Shape& whole) { return {Shape(whole.size(), 0), whole}; }
  bool operator==(const Box&) const = default;
};

struct Piece {
  std::string name;
  std::string dtype;  ///< As safetensors spells it: "F32".
  Shape whole;
  Box box;
  std::uint64_t begin = 0;  ///< From the end of the part's header.
  std::uint64_t checksum = 0;
  bool is_finite = true;  ///< Found out together with the checksum.

  [[nodiscard]] std::uint64_t bytes() const;
  bool operator==(const Piece&) const = default;
};

/// From the name of a tied tensor to the name under which it is stored.
using Ties = std::map<std::string, std::string>;

/// Stored bytes are not what was written. An earlier checkpoint may still be whole.
class Damage : public Error {
 public:
  explicit Damage(const std::string& message) : Error(ErrorKind::kSystem, message) {}
};

/// 0 for a type that is unknown.
std::size_t size_of(const std::string& dtype);
/// Whether the type is one that safetensors has a name for.
bool is_safetensors_type(const std::string& dtype);
std::uint64_t volume_of(const Shape& shape);

/// Empty in some dimension if the boxes do not meet.
Box overlap_of(const Box& a, const Box& b);

/// Whether the boxes hold each element of a tensor of the shape `whole` exactly once.
bool tile(std::vector<Box> boxes, const Shape& whole);

/// A rank may hold several boxes of one tensor, and the names in its file must differ. This is the
/// name of the box with that index, which for the first is the tensor's.
std::string box_name(const std::string& tensor, std::size_t index);
/// The name of the tensor that a piece is a box of.
std::string tensor_name_of(std::string piece);
bool is_further_box(const std::string& piece);

/// "[3, 4]".
std::string shape_text(const Shape& shape);

/// Throws Damage unless the piece has a known type, is within the limits and lies in its tensor.
void check_sound(const Piece& piece);

}  // namespace convoy::checkpoint
