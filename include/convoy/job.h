#pragma once

#include <ATen/core/Tensor.h>
#include <convoy/error.h>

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

 private:
  struct State;
  friend Job init(const InitOptions& options);
  explicit Job(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// Joins the job that the launcher's variables describe; without them, is rank 0 of 1. Returns once
/// all ranks have joined. Later calls return the same job and ignore their options.
Job init(const InitOptions& options = {});

}  // namespace convoy
