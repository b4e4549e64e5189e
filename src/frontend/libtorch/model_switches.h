#pragma once

// The switches that act inside one of LibTorch's models. Each lasts until its object ends.

#include <torch/nn/module.h>

#include "train/comm/process_group.h"
#include "train/compat/annotations.h"

namespace convoy::train {

/// Returns each submodule's name, and whether it can be called.
std::vector<std::pair<std::string, bool>> submodules_of(const torch::nn::Module& model);

class Recomputation {
 public:
  /// What each checkpointed module is annotated with.
  using HasRun = std::shared_ptr<std::atomic<bool>>;

  Recomputation(torch::nn::Module& model, const std::vector<std::string>& checkpoints);
  Recomputation(const Recomputation&) = delete;
  Recomputation& operator=(const Recomputation&) = delete;
  ~Recomputation();

  /// Call it after the first forward pass. It reports the checkpointed modules that did not run.
  void check_was_used();

 private:
  std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> checkpoints_;
  std::vector<std::function<void()>> undo_;
  bool is_checked_ = false;
  Annotations<HasRun> annotations_;
};

class SharedStatistics {
 public:
  SharedStatistics(torch::nn::Module& model, const GroupPtr& group);

  /// What a batch norm's running mean, or else its weight, is annotated with.
  struct Norm {
    at::Tensor tensor;
    GroupPtr group;
    std::shared_ptr<torch::nn::Module> module;
  };

 private:
  Annotations<Norm> annotations_;
};

}  // namespace convoy::train
