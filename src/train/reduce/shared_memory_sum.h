#pragma once

#include "train/compat/bucket_allocator.h"
#include "train/reduce/replica_sum.h"

namespace convoy::train {

/// For CPU workers on one machine, whose slots lie in shared memory. Each worker sums one stretch
/// of all slots where they lie, a block at a time so that the partial sums stay in the cache, and
/// writes the total straight into every worker's first slot.
class SharedMemorySum : public ReplicaSum {
 public:
  SharedMemorySum(Communicator& ranks, std::int64_t shards, const Tensors& parameters);

  void begin_step(const Dealing& dealing) override;
  void add_shard(std::int64_t shard) override;
  void finish(const std::string& used, bool is_flushed) override;
  /// All workers have the same gradients, so each computes the norms of only some.
  at::Tensor norm(const Tensors& parameters) override;

 private:
  [[nodiscard]] std::byte* address(std::size_t lane, int rank, int slot) const;
  void sum_block(std::size_t lane, std::size_t at, std::size_t bytes);

  Communicator& ranks_;
  std::vector<SumMove> moves_;
  std::vector<std::shared_ptr<collective::SharedBuffer>> buffers_;  ///< By lane.
  std::vector<std::unique_ptr<BucketReservation>> reservations_;    ///< By entry. Some are null.
  std::vector<std::size_t> own_norms_;  ///< The entries whose norms this worker computes.
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> terms_;
  std::vector<std::byte*> totals_;
};

}  // namespace convoy::train
