#include "checkpoint/piece_source.h"

namespace convoy::checkpoint {

PieceSource::PieceSource(std::vector<Piece> pieces, Ties ties)
    : header_{std::move(pieces), std::move(ties)}, header_bytes_(pack_and_encode(header_)) {}

std::string_view PieceSource::read(std::uint64_t offset) {
  if (offset < header_.size) return std::string_view(header_bytes_).substr(offset);
  const std::size_t index = header_.piece_at(offset);
  const Piece& piece = header_.pieces[index];
  const std::uint64_t inside = offset - header_.size - piece.begin;
  return read_piece(index, inside).substr(0, piece.bytes() - inside);
}

}  // namespace convoy::checkpoint
