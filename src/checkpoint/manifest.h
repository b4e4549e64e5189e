#pragma once

// manifest.json, whose presence makes a checkpoint. docs/checkpoint-format.md describes it.

#include <string_view>

#include "checkpoint/piece.h"

namespace convoy::checkpoint {

inline constexpr int kFormatVersion = 1;
inline constexpr std::size_t kMaxManifestBytes = std::size_t{256} << 20;
inline constexpr int kMaxParts = 99'999;

/// All that is not a tensor, as JSON text. Only the fronts look inside.
struct Values {
  std::string state = "null";
  std::string own = "{}";         ///< One rank's, by path.
  std::string position = "null";  ///< Of the loop that saved.
};

struct Part {
  int rank = 0;
  std::uint64_t size = 0;
  std::uint64_t header_size = 0;
  std::uint64_t header_checksum = 0;
  std::string own = "{}";
  std::vector<Piece> pieces;
};

/// With one part only, it is a rank's *receipt* for that part.
struct Manifest {
  std::int64_t step = 0;
  std::int64_t time = 0;  ///< Microseconds since 1970.
  int world_size = 1;
  std::string state = "null";
  std::string position = "null";
  Ties ties;
  std::vector<Part> parts;

  [[nodiscard]] std::uint64_t bytes() const;
};

std::string encode_manifest(const Manifest& manifest);

/// Throws Damage, or a mismatch error for a whole manifest of a later format.
Manifest decode_manifest(std::string_view text);

/// The manifest of which these are the receipts, by rank.
Manifest merge_receipts(std::vector<Manifest> receipts);

/// The tensors of a dict in a manifest's `state`, from key to stored name. Dots in `path` lead into
/// inner dicts. Throws, naming the choices, if there is no such dict.
std::vector<std::pair<std::string, std::string>> tensors_under(const std::string& state,
                                                               const std::string& path);

}  // namespace convoy::checkpoint
