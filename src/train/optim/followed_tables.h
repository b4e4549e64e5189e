#pragma once

#include "train/embedding/table_gradients.h"
#include "train/optim/update_stage.h"

namespace convoy::train {

/// The parameter servers' tables that follow one DistributedOptimizer. Their gradients take the
/// same way as its parameters', and are pushed in its update. In a job without servers it does
/// nothing.
class FollowedTables {
 public:
  explicit FollowedTables(UpdateContext& context);

  /// These tables follow in every backward pass, not only in those that `hold_backward_of` gets.
  void follow(const std::set<std::string>& tables);
  /// `scale` is undefined if the loss is not scaled.
  void hold_backward_of(const at::Tensor& loss, const at::Tensor& scale);
  /// Whether the job has servers, which is the same on all ranks.
  [[nodiscard]] static bool are_possible();
  [[nodiscard]] bool has_gradients() const { return !held_->is_empty(); }

  /// Call it after each batch. Under gradient_merge it adds the batch's gradients to the sums.
  void merge_batch();
  /// Under gradient_merge: makes the sums the gradients of the update.
  void end_merge();

  /// All ranks call it. Returns a parameter whose gradient is not finite if some rank's gradient
  /// for a table is not, for amp to inspect.
  at::Tensor overflow_witness();
  /// All ranks call it. Returns the squared norm of the step's gradient.
  double squared_norm();
  void scale(double factor);
  /// Sends the gradients as one step, at the scheduler's rate. With `is_together` all ranks call
  /// it, so a synchronous trainer without gradients takes part in the step too.
  void push(bool is_together);
  void drop_batch();

  void add_state(std::map<std::string, StageState>& state) const;
  void load(const std::map<std::string, StageState>& state);

 private:
  void collect();
  [[nodiscard]] double present_rate() const;
  [[nodiscard]] double rate_factor() const;

  UpdateContext& context_;
  std::shared_ptr<HeldGradients> held_ = std::make_shared<HeldGradients>();
  std::vector<TableGradient> sums_;
  std::int64_t merged_batches_ = 0;
  bool has_followed_ = false;
  double first_rate_;  ///< The optimizer's, before any scheduler.

  /// In synchronous mode the servers keep the mean gradient whose norm they have measured.
  struct Measured {
    std::int64_t passes = 0;  ///< Those that it covers.
    double scale = 1;
  };
  std::optional<Measured> measured_;
};

}  // namespace convoy::train
