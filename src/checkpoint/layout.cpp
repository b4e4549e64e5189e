#include "checkpoint/layout.h"

#include <algorithm>

#include "base/text.h"

namespace convoy::checkpoint {
namespace {

/// Each rank keeps its own value of a buffer up to this size, and rank 0 stores any such tensor.
constexpr std::uint64_t kSmall = std::uint64_t{64} << 10;
/// A tensor below this size stays whole, even where one rank then has more than its share.
constexpr std::uint64_t kWorthSplitting = std::uint64_t{64} << 20;

class Planner {
 public:
  Planner(const std::vector<TensorInfo>& tensors, int rank, int world_size, bool are_ranks_equal)
      : tensors_(tensors),
        rank_(rank),
        keeps_buffers_(rank != 0 && !are_ranks_equal),
        loads_(world_size, 0) {}

  Layout plan() {
    std::vector<std::size_t> large;
    std::uint64_t total = 0;
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      if (place_at_once(index)) continue;
      large.push_back(index);
      total += bytes_of(index);
    }
    std::ranges::stable_sort(large, std::greater(), [&](auto index) { return bytes_of(index); });
    const std::uint64_t share = std::max(total / loads_.size(), kWorthSplitting);
    for (const std::size_t index : large) {
      bytes_of(index) > share ? split_rows(index) : give_to_least_loaded(index);
    }

    // In the order of the state, so that a reader of the model alone reads one stretch.
    std::vector<Piece>& pieces = layout_.header.pieces;
    std::ranges::sort(pieces, {}, [&](const Piece& p) { return origins_.at(p.name).tensor; });
    layout_.header_bytes = pack_and_encode(layout_.header);
    for (const Piece& piece : pieces) layout_.origins.push_back(origins_.at(piece.name));
    return std::move(layout_);
  }

 private:
  [[nodiscard]] std::uint64_t bytes_of(std::size_t index) const {
    return volume_of(tensors_[index].box.shape) * size_of(tensors_[index].dtype);
  }

  /// Returns false for a tensor that is to be shared out.
  bool place_at_once(std::size_t index) {
    const TensorInfo& tensor = tensors_[index];
    const bool own = tensor.sharing == Sharing::kOwn;
    if (!tensor.tied_to.empty()) {
      if (own || rank_ == 0) layout_.header.ties.emplace(tensor.name, tensor.tied_to);
      return true;
    }
    const bool is_whole = !own && !is_shard(tensor.sharing);
    if (is_whole && !tensor.ranks_differ && bytes_of(index) > kSmall) return false;
    if (own || tensor.sharing == Sharing::kShard || (is_whole && rank_ == 0))
      take(index, tensor.name, tensor.box);
    if (tensor.keeps_own || (keeps_buffers_ && is_kept_for_each_rank(tensor)))
      take(index, own_name(tensor.name, rank_), tensor.box);
    return true;
  }

  void give_to_least_loaded(std::size_t index) {
    const auto least = std::ranges::min_element(loads_);
    *least += bytes_of(index);
    if (least - loads_.begin() == rank_) take(index, tensors_[index].name, tensors_[index].box);
  }

  void split_rows(std::size_t index) {
    Box box = tensors_[index].box;
    const std::int64_t rows = box.shape[0];
    const std::int64_t ranks = std::ssize(loads_);
    if (rows < ranks) return give_to_least_loaded(index);
    box.offsets[0] = rows * rank_ / ranks;
    box.shape[0] = rows * (rank_ + 1) / ranks - box.offsets[0];
    take(index, tensors_[index].name, box);
  }

  void take(std::size_t index, const std::string& name, const Box& box) {
    const TensorInfo& tensor = tensors_[index];
    layout_.header.pieces.push_back({name, tensor.dtype, tensor.whole, box});
    origins_[name] = {index, box.shape.empty() ? 0 : box.offsets[0] - tensor.box.offsets[0]};
  }

  const std::vector<TensorInfo>& tensors_;
  int rank_;
  bool keeps_buffers_;
  std::vector<std::uint64_t> loads_;  ///< By rank.
  std::map<std::string, Layout::Origin> origins_;
  Layout layout_;
};

}  // namespace

bool is_shard(Sharing sharing) {
  return sharing == Sharing::kShard || sharing == Sharing::kShardCopy ||
         sharing == Sharing::kShardElsewhere;
}

bool is_kept_for_each_rank(const TensorInfo& tensor) {
  return tensor.sharing == Sharing::kBuffer &&
         volume_of(tensor.whole) * size_of(tensor.dtype) <= kSmall;
}

std::string describe_structure(const std::vector<TensorInfo>& tensors) {
  std::string lines;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.sharing == Sharing::kOwn || is_further_box(tensor.name)) continue;
    lines += concat('\'', tensor.name, "' as ", is_shard(tensor.sharing) ? "a shard of " : "",
                    tensor.dtype, ' ', shape_text(tensor.whole),
                    tensor.tied_to.empty() ? "" : " tied to ", tensor.tied_to, '\n');
  }
  return lines;
}

Layout plan_layout(const std::vector<TensorInfo>& tensors, int rank, int world_size,
                   bool are_ranks_equal) {
  return Planner(tensors, rank, world_size, are_ranks_equal).plan();
}

std::string own_name(const std::string& name, int rank) { return concat(name, '@', rank); }

}  // namespace convoy::checkpoint
