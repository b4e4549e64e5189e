#include "train/reduce/sum_buffers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <cstring>

#include "collective/reduce.h"

namespace convoy::train {
namespace {

using collective::DataType;

/// Each worker sums one stretch of all the buffers where they lie, a block at a time so that the
/// partial sums stay in the cache, and writes the total straight to every worker.
class SharedSumBuffers : public SumBuffers {
 public:
  SharedSumBuffers(Communicator& ranks, std::int64_t count, const at::TensorOptions& options,
                   int depth)
      : group_(ranks.shared_memory()),
        rank_(ranks.rank()),
        size_(ranks.size()),
        bytes_(count * options.dtype().itemsize()),
        buffer_(group_.allocate(bytes_, static_cast<std::uint8_t>(depth))) {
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

/// Each worker gets one stretch of every span, sums it along the tree, and hands out the total.
class NetworkSumBuffers : public SumBuffers {
 public:
  NetworkSumBuffers(Communicator& ranks, std::int64_t count, const at::TensorOptions& options,
                    int depth)
      : ranks_(ranks) {
    const std::int64_t stretch = (count + ranks.size() - 1) / ranks.size();
    for (int slot = 0; slot < depth; ++slot)
      slots.push_back(at::zeros({stretch * ranks.size()}, options));
  }

  void sum(const std::vector<SumMove>& moves) override {
    if (ranks_.size() == 1) return;
    const at::Device via = ranks_.route(slots[0].device());
    const std::int64_t stretch = slots[0].numel() / ranks_.size();
    const auto bytes = static_cast<std::int64_t>(stretch * slots[0].element_size());
    std::vector<std::int64_t> arriving(ranks_.size(), 0);
    std::vector<at::Tensor> own{slots[0].view({ranks_.size(), stretch}).narrow(1, 0, 0)};
    for (const SumMove& move : moves) {
      arriving[move.rank] += bytes;
      if (move.rank == ranks_.rank())
        own.push_back(slots[move.slot].view({ranks_.size(), stretch}));
    }
    std::vector<std::int64_t> leaving(ranks_.size(), arriving[ranks_.rank()]);
    const at::Tensor packed = at::cat(own, 1).to(via).view(-1);
    at::Tensor sent = packed.numel() > 0 ? packed.view(at::kByte)
                                         : at::empty({0}, packed.options().dtype(at::kByte));
    const at::Tensor spans = at::empty({std::ssize(moves), stretch}, packed.options());
    at::Tensor received = spans.view(-1).view(at::kByte);
    ranks_.enqueue(
        [&](auto& backend) { return backend.alltoall_base(received, sent, arriving, leaving); },
        via);

    std::vector<at::Tensor> stack;
    for (const SumMove& move : moves) {
      stack.push_back(spans[&move - moves.data()]);
      for (int done = 0; done < move.additions; ++done, stack.pop_back())
        stack[stack.size() - 2].add_(stack.back());
    }
    slots[0].copy_(ranks_.gather_flat(stack[0].view(at::kByte)).view(slots[0].scalar_type()));
  }

 private:
  Communicator& ranks_;
};

}  // namespace

std::unique_ptr<SumBuffers> SumBuffers::make(Communicator& ranks, std::int64_t count,
                                             const at::TensorOptions& options, int slots) {
  if (ranks.on_one_machine() && options.device().is_cpu())
    return std::make_unique<SharedSumBuffers>(ranks, count, options, slots);
  return std::make_unique<NetworkSumBuffers>(ranks, count, options, slots);
}

}  // namespace convoy::train
