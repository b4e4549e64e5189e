#include <ATen/ops/from_blob.h>

#include <numeric>

#include "base/error.h"
#include "collective/reduce.h"
#include "train/comm/backend.h"
#include "train/comm/gather_text.h"
#include "train/comm/link.h"

namespace convoy::train {
namespace {

using collective::DataType;

/// Each worker sums one stretch of all the buffers where they lie, a block at a time so that the
/// partial sums stay in the cache, and writes the total straight to every worker.
class SharedSumBuffers : public SumBuffers {
 public:
  SharedSumBuffers(collective::Group& group, const Assignment& place, std::int64_t count,
                   const at::TensorOptions& options, int depth)
      : group_(group),
        rank_(place.rank),
        size_(place.size),
        bytes_(count * options.dtype().itemsize()),
        buffer_(group.allocate(bytes_, static_cast<std::uint8_t>(depth))) {
    for (int slot = 0; slot < depth; ++slot) {
      slots.push_back(
          at::from_blob(address(rank_, slot), {count}, [held = buffer_](void*) {}, options));
    }
    type_ = *data_type_of(slots[0]);
  }

  void sum(const std::vector<SumMove>& moves) override {
    if (size_ == 1) return;
    const std::size_t blocks = (bytes_ + kBlock - 1) / kBlock;
    const std::size_t end = std::min(bytes_, blocks * (rank_ + 1) / size_ * kBlock);
    // Two spans need no partial sum, and so no blocks.
    const std::size_t stride = moves.size() == 2 ? bytes_ : kBlock;
    scratch_.resize(moves.size() * kBlock);
    for (std::size_t at = blocks * rank_ / size_ * kBlock; at < end; at += stride) {
      sum_block(moves, at, std::min(stride, end - at));
    }
    group_.barrier();
  }

 private:
  static constexpr std::size_t kBlock = std::size_t{16} << 10;

  /// The last copy is the one on huge pages.
  [[nodiscard]] std::byte* address(int rank, int slot) const {
    return buffer_->part(rank, buffer_->copies() - 1 - slot);
  }

  void sum_block(const std::vector<SumMove>& moves, std::size_t at, std::size_t bytes) {
    const std::size_t count = bytes / collective::size_of(type_);
    totals_.clear();
    for (int rank = 0; rank < size_; ++rank) totals_.push_back(address(rank, 0) + at);
    stack_.clear();
    for (const SumMove& move : moves) {
      stack_.push_back(address(move.rank, move.slot) + at);
      for (int done = 0; done < move.additions; ++done) {
        const bool is_total = &move == &moves.back() && stack_.size() == 2;
        std::byte* const partial = &scratch_[(stack_.size() - 2) * kBlock];
        collective::reduce(type_, collective::ReduceOp::kSum, std::span(stack_).last(2),
                           is_total ? std::span<std::byte* const>(totals_) : std::span(&partial, 1),
                           count);
        stack_.pop_back();
        stack_.back() = partial;
      }
    }
    for (int rank = 1; moves.size() == 1 && rank < size_; ++rank)
      std::memcpy(totals_[rank], totals_[0], bytes);
  }

  collective::Group& group_;
  int rank_;
  int size_;
  std::size_t bytes_;
  std::shared_ptr<collective::SharedBuffer> buffer_;
  DataType type_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> stack_;
  std::vector<std::byte*> totals_;
};

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

class MemoryLink : public Link {
 public:
  MemoryLink(const Assignment& place, Duration timeout)
      : place_(place),
        group_({"convoy-team-" + place.name, place.rank, all_ranks(place.size), timeout}) {}

  std::vector<std::string> gather(const std::string& text, std::size_t usual) override {
    return gather_text(
        text, place_.size,
        [this](std::string& all, const std::string& own) {
          std::vector<std::byte*> outputs;
          for (std::size_t at = 0; at < all.size(); at += own.size())
            outputs.push_back(reinterpret_cast<std::byte*>(&all[at]));
          group_.all_gather(reinterpret_cast<const std::byte*>(own.data()), outputs, own.size(),
                            DataType::kUInt8);
        },
        usual);
  }

  void broadcast(std::byte* data, std::size_t bytes, int root) override {
    group_.broadcast(data, bytes, DataType::kUInt8, root);
  }

  void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) override {
    const at::Tensor copy =
        tensor.to(at::kCPU, tensor.scalar_type(), false, true, at::MemoryFormat::Contiguous);
    const std::optional<collective::ReduceOp> own_op = supported(op, copy);
    if (!own_op)
      fail_invalid("job.all_reduce has no such operation for ",
                   c10::toString(tensor.scalar_type()));
    const DataType type = *data_type_of(copy);
    group_.all_reduce(static_cast<std::byte*>(copy.data_ptr()),
                      copy.nbytes() / collective::size_of(type), type, *own_op);
    tensor.copy_(copy);
  }

  std::unique_ptr<SumBuffers> make_buffers(std::int64_t count, const at::TensorOptions& options,
                                           int slots) override {
    if (!options.device().is_cpu())
      fail_invalid("a parameter is on ", options.device().str(),
                   ", but the job's device is the CPU");
    return std::make_unique<SharedSumBuffers>(group_, place_, count, options, slots);
  }

 private:
  Assignment place_;
  collective::Group group_;
};

}  // namespace

std::unique_ptr<Link> link_by_memory(const Assignment& place, Duration timeout) {
  return std::make_unique<MemoryLink>(place, timeout);
}

}  // namespace convoy::train
