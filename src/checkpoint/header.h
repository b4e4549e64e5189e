#pragma once

// The header of a safetensors file: its length in 8 bytes, then JSON.

#include <string_view>

#include "checkpoint/piece.h"

namespace convoy::checkpoint {

/// The safetensors package refuses a longer header.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

struct Header {
  std::vector<Piece> pieces;  ///< In the order of their bytes, with no gap. They have no checksums.
  Ties ties;
  std::uint64_t size = 0;  ///< Including the 8-byte length.

  [[nodiscard]] std::uint64_t file_size() const {
    return size + (pieces.empty() ? 0 : pieces.back().begin + pieces.back().bytes());
  }
  /// The index of the piece that holds the byte at this offset of the file.
  [[nodiscard]] std::size_t piece_at(std::uint64_t offset) const;
};

/// Prepares a header for writing, and returns its bytes. It orders the pieces so that each is
/// aligned for its type, and sets their `begin` and the header's `size`.
std::string pack_and_encode(Header& header);

/// Reads the header at the start of `file`. Throws Damage.
Header decode_header(std::string_view file);

}  // namespace convoy::checkpoint
