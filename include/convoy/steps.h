#pragma once

// What `job.steps` returns.

#include <ATen/core/Tensor.h>
#include <convoy/error.h>
#include <convoy/sample_fields.h>

#include <chrono>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace convoy {
class DistributedOptimizer;

/// A worker was lost during `job.all_reduce` or `job.barrier`. The tensor is as it was. The loop
/// goes on if this is caught.
class TeamChanged : public Error {
 public:
  explicit TeamChanged(const std::string& message) : Error(ErrorKind::kPeerLost, message) {}
};

struct StepsOptions {
  std::int64_t batch = 0;  ///< Samples a step, over all workers.
  /// Into how many parts each batch is cut. That many workers can share it.
  std::int64_t shards = 0;
  std::int64_t epochs = 1;  ///< Below 0: no end.
  std::int64_t seed = 0;
  bool shuffle = true;
  int loader_workers = 0;  ///< Processes that load ahead.
  int threads = 1;         ///< Of each worker, inside the loop.
  std::optional<std::chrono::duration<double>> save_interval = std::nullopt;
  /// False lets an accelerator use its fastest kernels, whose bits differ from run to run.
  bool deterministic = true;
};

/// A reference to a LibTorch optimizer, or to a DistributedOptimizer.
struct AnyOptimizer {
  // NOLINTBEGIN(*-explicit-*)
  AnyOptimizer(torch::optim::Optimizer& optimizer) : plain(&optimizer) {}
  AnyOptimizer(DistributedOptimizer& optimizer) : distributed(&optimizer) {}
  // NOLINTEND(*-explicit-*)

  torch::optim::Optimizer* plain = nullptr;
  DistributedOptimizer* distributed = nullptr;
};

namespace detail {

class StepsCore;

/// Makes a shard's tensors from the indices of its samples. It calls its second argument before it
/// gets each sample.
using LoadShard = std::function<Tensors(const std::vector<std::int64_t>&,
                                        const std::function<void(std::int64_t)>&)>;

bool next_step(StepsCore& core);
std::optional<Tensors> next_shard(StepsCore& core);
Tensors stack_fields(const std::vector<Tensors>& samples);

/// The part of a step that does not depend on the type of its batches.
class StepBase {
 public:
  /// Both count from 0.
  [[nodiscard]] std::int64_t index() const;
  [[nodiscard]] std::int64_t epoch() const;
  /// The mean over the global batch. Throws before a commit that has returned true.
  [[nodiscard]] double loss() const;

  /// For the mean loss of the running shard. `weight` is by default its number of samples; for a
  /// language model give its number of tokens. It never throws for a lost peer.
  void backward(const at::Tensor& loss, std::optional<double> weight = std::nullopt);

  /// Sums the shards' gradients, clips their joint 2-norm if asked, and updates. False if a worker
  /// was lost first: nothing has changed, and the loop does this step again. Also false if `amp`
  /// has skipped the update for an overflow, and then the loop goes on.
  bool commit(const std::vector<AnyOptimizer>& optimizers = {},
              std::optional<double> clip_norm = std::nullopt);
  bool commit(AnyOptimizer optimizer, std::optional<double> clip_norm = std::nullopt) {
    return commit(std::vector{optimizer}, clip_norm);
  }

 protected:
  explicit StepBase(std::shared_ptr<StepsCore> core) : core_(std::move(core)) {}
  std::shared_ptr<StepsCore> core_;
};

}  // namespace detail

/// One global batch. Iterating over it gives this worker's shards.
template <typename Batch>
class Step : public detail::StepBase {
 public:
  class Iterator {
   public:
    Batch& operator*() { return *batch_; }
    Iterator& operator++() {
      const std::optional<detail::Tensors> fields = detail::next_shard(*core_);
      batch_ = fields ? std::optional(detail::from_fields<Batch>(*fields)) : std::nullopt;
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

   private:
    friend class Step;
    explicit Iterator(detail::StepsCore& core) : core_(&core) { ++*this; }

    detail::StepsCore* core_;
    std::optional<Batch> batch_;
  };

  Iterator begin() { return Iterator(*core_); }
  static std::default_sentinel_t end() { return {}; }

 private:
  template <typename>
  friend class Steps;
  explicit Step(std::shared_ptr<detail::StepsCore> core) : StepBase(std::move(core)) {}
};

template <typename Batch>
class Steps {
 public:
  class Iterator {
   public:
    Step<Batch>& operator*() const { return *step_; }
    Iterator& operator++() {
      if (!detail::next_step(*step_->core_)) step_ = nullptr;
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return step_ == nullptr; }

   private:
    friend class Steps;
    explicit Iterator(Step<Batch>& step) : step_(&step) { ++*this; }

    Step<Batch>* step_;
  };

  Iterator begin() { return Iterator(step_); }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class Job;
  explicit Steps(std::shared_ptr<detail::StepsCore> core) : step_(std::move(core)) {}

  Step<Batch> step_;
};

}  // namespace convoy
