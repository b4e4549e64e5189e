#include "checkpoint/contents.h"

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/piece_source.h"

namespace convoy::checkpoint {
namespace {

constexpr std::uint64_t kBlock = std::uint64_t{4} << 20;

std::int64_t rows_of(const Box& box) { return box.shape.empty() ? 1 : box.shape[0]; }

/// Fills `block` with about kBlock bytes of whole rows, from `first_row` on: at least one row, and
/// at most `rows_left`. Returns how many.
std::int64_t copy_block(Contents& contents, std::size_t tensor, std::int64_t first_row,
                        std::int64_t rows_left, std::uint64_t row_bytes, std::string& block) {
  const auto rows = std::clamp<std::int64_t>(kBlock / row_bytes, 1, rows_left);
  block.resize(rows * row_bytes);
  contents.copy(tensor, first_row, rows, reinterpret_cast<std::byte*>(block.data()));
  contents.finish_copies();
  return rows;
}

class LiveSource : public PieceSource {
 public:
  LiveSource(std::shared_ptr<const Layout> layout, std::shared_ptr<Contents> contents,
             std::shared_ptr<std::atomic<bool>> moved_on)
      : PieceSource(layout->header, layout->header_bytes),
        layout_(std::move(layout)),
        contents_(std::move(contents)),
        moved_on_(std::move(moved_on)) {}

 private:
  std::string_view read_piece(std::size_t index, std::uint64_t offset) override {
    const Piece& piece = header().pieces[index];
    const auto [tensor, first_row] = layout_->origins[index];
    const std::uint64_t row_bytes = piece.bytes() / rows_of(piece.box);
    const auto row = static_cast<std::int64_t>(offset / row_bytes);
    copy_block(*contents_, tensor, first_row + row, rows_of(piece.box) - row, row_bytes, block_);
    if (*moved_on_) fail(ErrorKind::kSystem, "the save was interrupted");
    return std::string_view(block_).substr(offset % row_bytes);
  }

  std::shared_ptr<const Layout> layout_;
  std::shared_ptr<Contents> contents_;
  std::shared_ptr<std::atomic<bool>> moved_on_;
  std::string block_;
};

}  // namespace

std::vector<std::uint64_t> Contents::checksums(const std::vector<std::size_t>& indices,
                                               std::optional<std::uint64_t> /*sample_seed*/) {
  std::vector<std::uint64_t> sums;
  sums.reserve(indices.size());
  for (const std::size_t index : indices) sums.push_back(checksum_by_rows(index));
  return sums;
}

std::uint64_t Contents::checksum_by_rows(std::size_t tensor) {
  const Box& box = tensors[tensor].box;
  const std::uint64_t bytes = volume_of(box.shape) * size_of(tensors[tensor].dtype);
  Checksum sum;
  std::string block;
  for (std::int64_t row = 0; bytes > 0 && row < rows_of(box);) {
    row += copy_block(*this, tensor, row, rows_of(box) - row, bytes / rows_of(box), block);
    sum.add(block);
  }
  return sum.value();
}

bool copy_part(const Layout& layout, Contents& contents, std::byte* out, bool may_defer) {
  const Header& header = layout.header;
  std::memcpy(out, layout.header_bytes.data(), header.size);
  bool has_deferred = false;
  for (std::size_t index = 0; index < header.pieces.size(); ++index) {
    const Piece& piece = header.pieces[index];
    const auto [tensor, first_row] = layout.origins[index];
    std::byte* place = out + header.size + piece.begin;
    if (piece.bytes() == 0) continue;
    if (may_defer && contents.defer_copy(tensor, first_row, rows_of(piece.box), place))
      has_deferred = true;
    else
      contents.copy(tensor, first_row, rows_of(piece.box), place);
  }
  contents.finish_copies();
  if (has_deferred) contents.guard_deferred();
  return has_deferred;
}

std::unique_ptr<fs::Source> live_source(std::shared_ptr<const Layout> layout,
                                        std::shared_ptr<Contents> contents,
                                        std::shared_ptr<std::atomic<bool>> moved_on) {
  return std::make_unique<LiveSource>(std::move(layout), std::move(contents), std::move(moved_on));
}

Manifest write_live_part(const Directory& directory, const Label& label,
                         const std::shared_ptr<Contents>& contents) {
  const auto layout =
      std::make_shared<Layout>(plan_layout(contents->tensors, label.rank, label.world_size));
  LiveSource source(layout, contents, std::make_shared<std::atomic<bool>>(false));
  return write_part(directory, label, layout->header, source, false);
}

}  // namespace convoy::checkpoint
