#pragma once

#include "checkpoint/header.h"
#include "fs/storage.h"

namespace convoy::checkpoint {

/// The bytes of a safetensors file that is being written. A derived class supplies those of the
/// pieces.
class PieceSource : public fs::Source {
 public:
  /// The file has the pieces in the order that `pack_and_encode` gives them.
  explicit PieceSource(std::vector<Piece> pieces, Ties ties = {});
  /// For a header that has been through `pack_and_encode`, which returned `header_bytes`.
  PieceSource(Header header, std::string header_bytes)
      : header_(std::move(header)), header_bytes_(std::move(header_bytes)) {}

  [[nodiscard]] const Header& header() const { return header_; }
  [[nodiscard]] std::uint64_t size() const final { return header_.file_size(); }
  std::string_view read(std::uint64_t offset) override;

 private:
  /// Returns some bytes of `header().pieces[index]`, from `offset` in that piece: at least one. Any
  /// beyond the piece's end are ignored.
  virtual std::string_view read_piece(std::size_t index, std::uint64_t offset) = 0;

  Header header_;
  std::string header_bytes_;
};

}  // namespace convoy::checkpoint
