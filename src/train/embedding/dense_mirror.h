#pragma once

#include "train/compat/annotations.h"
#include "train/compat/autograd_hooks.h"
#include "train/embedding/embedding_session.h"

namespace convoy::train {

/// Marks a parameter, for the optimizers whose model has it.
struct InDenseTable {
  std::string table;
};

/// Keeps parameters equal to a dense table, and gives their gradients to the step.
class DenseMirror {
 public:
  /// All trainers construct it together. Parameters that need no gradient are left alone.
  DenseMirror(std::string table, const std::vector<at::Tensor>& parameters,
              const ps::TableOptions& options);

  void before_forward(bool training);
  /// Brings the parameters up to date. Within a step they stay as its first forward pass saw them.
  void refresh();
  /// Writes the parameters to the table, after they were loaded.
  void assign();

 private:
  void pull();
  void warn_of_changed_freezing() const;

  std::string table_;
  bool moves_without_gradient_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> left_out_;  ///< Frozen at construction, and so not in the table.
  std::vector<std::unique_ptr<GradientHook>> hooks_;
  Annotations<InDenseTable> annotations_;
  at::Tensor flat_;
  bool is_pushing_ = false;    ///< Set by the last forward pass that ran with gradients enabled.
  std::int64_t version_ = -1;  ///< The EmbeddingSession's version at the last pull for training.
};

}  // namespace convoy::train
