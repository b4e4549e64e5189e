#pragma once

#include <ATen/core/Tensor.h>
#include <convoy/epochs.h>
#include <convoy/error.h>
#include <convoy/state.h>

#include <chrono>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace convoy {

struct InitOptions {
  /// How long the ranks wait for each other, at the start and in every collective.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// By default this worker's accelerator, or the CPU where there is none.
  std::optional<at::Device> device = std::nullopt;

  /// Where the job's loops save: a local path or a URL. By default the launcher's, if it has one.
  std::string checkpoint_dir = {};
  /// Between saves. By default the launcher's, or 300 s.
  std::optional<std::chrono::duration<double>> save_interval = std::nullopt;
  /// How many checkpoints stay. By default 3.
  std::optional<int> keep = std::nullopt;
  /// A signal on which the job saves and stops, as it does on SIGTERM.
  std::optional<int> preempt_signal = std::nullopt;
};

/// A worker's place in its job. Copies refer to the same job.
class Job {
 public:
  [[nodiscard]] int rank() const;
  [[nodiscard]] int world_size() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] at::Device device() const;
  [[nodiscard]] c10::intrusive_ptr<c10d::ProcessGroup> process_group() const;

  /// Reduces `tensor` over all ranks, in place, and returns it.
  at::Tensor all_reduce(const at::Tensor& tensor,
                        const c10d::ReduceOp& op = c10d::ReduceOp::SUM) const;
  void barrier() const;

  /// Adds to what the loops save and restore. They add torch's random generators themselves.
  void track(const State& state) const;

  /// The epochs below `count` that are still to do. It loads the newest checkpoint, and saves after
  /// an epoch once the interval has passed, and after the last. On SIGTERM all ranks save after the
  /// same epoch or batch, and call `exit`. Without a checkpoint directory it only counts.
  [[nodiscard]] Epochs epochs(std::int64_t count, const SaveOptions& options = {}) const;

  /// A loader's batches that are still to do, with saves between them. All ranks need as many.
  template <typename Loader>
  [[nodiscard]] Batches<Loader> batches(Loader& loader, const SaveOptions& options = {}) const {
    return {loader, pass(options)};
  }

  [[nodiscard]] std::optional<ActiveRange> active_range() const;

 private:
  struct Shared;
  friend Job init(const InitOptions& options);
  explicit Job(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  [[nodiscard]] detail::Pass pass(const SaveOptions& options) const;

  std::shared_ptr<Shared> shared_;
};

/// Joins the job that the launcher's variables describe; without them, is rank 0 of 1. Returns once
/// all ranks have joined. Later calls return the same job, and heed only a `checkpoint_dir` and the
/// options after it.
Job init(const InitOptions& options = {});

}  // namespace convoy
