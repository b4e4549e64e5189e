#pragma once

#include "train/parallel/autograd_hooks.h"
#include "train/ps/session.h"

namespace convoy::train {

/// Keeps parameters equal to a dense table, and gives their gradients to the step.
class DenseMirror {
 public:
  /// All trainers construct it together. Parameters that need no gradient are left alone.
  DenseMirror(std::string table, const std::vector<at::Tensor>& parameters,
              const ps::TableOptions& options);

  void before_forward(bool training);

 private:
  void pull();

  std::string table_;
  std::vector<at::Tensor> parameters_;
  std::vector<std::unique_ptr<GradientHook>> hooks_;
  at::Tensor flat_;
  std::int64_t version_ = -1;  ///< The session's, at the last pull for training.
};

}  // namespace convoy::train
