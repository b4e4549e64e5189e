#pragma once

#include <map>

#include "train/comm/communicator.h"
#include "train/comm/process_group.h"
#include "train/reduce/gradient_sum.h"
#include "train/reduce/stretch_exchange.h"

namespace convoy::train {

/// How FSDP2 has sharded the parameters. Here a *piece* is one worker's part of a parameter, and a
/// shard is still a part of the batch.
struct Sharding {
  /// The device mesh: a row of ranks for each replica of the model. It has every rank once.
  std::vector<std::vector<int>> mesh;
  /// Returns this worker's piece of a gradient and the dimension that is cut, or nothing for a
  /// tensor that every worker holds whole.
  std::function<std::optional<std::pair<at::Tensor, std::int64_t>>(const at::Tensor&)> piece_of;
};

/// The sum under FSDP2. All workers run forward and backward together, so shards are dealt in
/// *rounds*: in round k, worker r has shard k × workers + r.
///
/// `reduce_scatter` takes the place of FSDP's own. It brings each worker its piece of every shard's
/// gradient, and keeps the partial sums of the tree. In the last round it gives FSDP the total.
class ShardedSum : public GradientSum {
 public:
  /// `group` is the default group, which FSDP uses too. The references must stay valid.
  ShardedSum(Communicator& ranks, GroupPtr group, std::int64_t shards, const Sharding& sharding,
             const Tensors& parameters);

  /// `unit` numbers FSDP's groups of parameters. `input` has a piece for each rank in a row of the
  /// mesh, and may be `output` itself. Without `counts`, this worker adds zeros.
  void reduce_scatter(std::int64_t unit, const at::Tensor& output, const at::Tensor& input,
                      bool counts);
  /// A checksum of which parameters had gradients. It must be the same on all ranks.
  [[nodiscard]] std::uint64_t layout() const;

  void begin_step(const Dealing& dealing) override;
  void add_shard(std::int64_t shard) override;
  void finish(const std::string& used, bool is_flushed) override;
  [[nodiscard]] Tensors own_gradients(const Tensors& parameters) const override;
  /// Each gradient is gathered on one worker, so that its norm has the bits of an unsharded one's.
  at::Tensor norm(const Tensors& parameters) override;

 private:
  struct Place {
    std::int64_t replica = 0;
    std::int64_t piece = 0;
  };
  /// A gradient whose norm the rank `owner` computes.
  struct Gathered {
    std::size_t index;
    int owner;
    at::Tensor piece;
    std::int64_t dim;
    std::vector<std::int64_t> whole;
  };

  [[nodiscard]] bool is_last_round() const { return round_ + 1 == std::ssize(routes_); }
  [[nodiscard]] bool is_in_shared_memory(const at::Tensor& tensor) const {
    return tensor.is_cpu() && ranks_.on_one_machine();
  }
  void all_to_all(at::Tensor& received, Tensors sent, Hop& sizes, std::int64_t longest);
  /// `rows` has each rank's stretch. Adds this round's terms of the own stretch to `sums`.
  void add_stretches(PartialSums& sums, const at::Tensor& rows);
  /// Returns this round's shards, if every rank has one and they form one span of the tree.
  [[nodiscard]] std::optional<Span> span_of_round() const;
  /// Like `add_stretches`, for such a round in shared memory. It adds the terms where they arrive,
  /// and so copies less. Their sum goes to `place`.
  void add_span(PartialSums& sums, Span span, const Tensors& rows, const at::Tensor& place);
  /// In the last round, returns the own stretch's total.
  at::Tensor finish_round(PartialSums& sums) const;
  void sum_whole_gradients(const std::vector<std::size_t>& indices);
  void compute_norms(const std::vector<Gathered>& batch, Tensors& norms);

  Communicator& ranks_;
  GroupPtr group_;
  std::int64_t shards_;
  const Sharding& sharding_;
  const Tensors& parameters_;
  std::vector<Place> places_;     ///< By rank.
  std::vector<SumRoute> routes_;  ///< By round.

  std::int64_t round_ = 0;
  bool has_counted_ = false;           ///< In this step, on this worker.
  std::map<std::int64_t, int> calls_;  ///< By unit, in this round.
  /// By unit, call and first element. Whole parameters have units below 0.
  std::map<std::tuple<std::int64_t, int, std::int64_t>, PartialSums> sums_;
  std::string kinds_;  ///< A letter for each parameter, as in the first round.
  std::map<std::size_t, at::Tensor> whole_totals_;  ///< By parameter.
};

/// What the error says where shards or workers have gradients for different parameters.
inline constexpr const char* kShardedGradientsDiffer =
    "job.steps: under FSDP2, every shard must give gradients to the same parameters, in the same "
    "number of backward passes. Do not turn off set_requires_gradient_sync. If a shard may leave "
    "parameters unused, call set_reduce_scatter_unused_params(True), or add 0 * parameter.sum() to "
    "the output";

}  // namespace convoy::train
