#pragma once

#include "train/optim/followed_tables.h"
#include "train/reduce/optimizer_reduction.h"
#include "train/state/accumulation_watch.h"

namespace convoy::train {

/// The core of DistributedOptimizer in both languages: it takes each batch's gradients through the
/// reduction and the strategy's stages to the update.
class UpdatePipeline {
 public:
  struct Parameter {
    NamedTensor named;
    std::size_t group = 0;
    bool is_reduced_by_torch = false;  ///< Under its DDP or FSDP.
  };
  /// Each stage's state, keyed by the name of its switch.
  using State = std::map<std::string, StageState>;

  /// All ranks construct it together. It checks everything before it changes anything. In `setup`,
  /// the caller fills in only the optimizer's class, the wrapper and the submodules.
  UpdatePipeline(const Strategy& strategy, InnerOptimizer inner,
                 const std::vector<Parameter>& parameters, TrainingSetup setup,
                 const GroupPtr& group);

  /// For parameters that were added to the optimizer.
  void set_parameters(const std::vector<Parameter>& parameters);

  /// The parameter servers' tables of the optimizer's model. They follow the optimizer also where a
  /// loss does not pass through `before_backward`.
  void follow_tables(const std::set<std::string>& tables) { tables_.follow(tables); }
  /// Warns if the tables have gradients, which the caller's own clipping leaves out.
  void note_foreign_clipping() const;

  /// Reports a parameter that the model trains but this optimizer lacks. Warns if amp scales the
  /// loss.
  void note_left_out(const std::string& parameter) const;

  /// A GradScaler is about to decide on this batch. Warns where the ranks could decide differently.
  void note_grad_scaler() const;

  /// Checks the loss, and returns it scaled for its backward pass.
  at::Tensor before_backward(const at::Tensor& loss);
  void after_backward();
  /// Reduces and unscales the batch's gradients, and returns whether an update is due. It does this
  /// work once, however often it is called before the update. With `may_guess` it returns true
  /// where only the accelerator knows of an overflow, and a fused optimizer can skip the update.
  bool prepare(bool may_guess = false);
  /// Calls `prepare`, clips the gradients, and returns their norm before clipping. Returns NaN if
  /// no update is due.
  at::Tensor clip(double max_norm);
  /// Prepares, updates, and ends the batch. Returns whether it has updated.
  bool update();
  /// In place of `update`, for a caller without stages that steps the optimizer itself.
  void update_tables();
  /// For a script that steps the wrapped optimizer directly.
  void push_tables() { tables_.push(false); }
  [[nodiscard]] static bool may_have_tables() { return FollowedTables::are_possible(); }
  /// Ends a batch that gets no update.
  void forget_batch();
  /// Ends training with equal weights on all ranks. If stages still hold gradients, it prepares
  /// those and calls `step`, through which the front end calls `update`.
  void flush(const std::function<void()>& step);

  /// These run the stages' inspection for `job.steps`, which reduces the gradients itself and
  /// scales those of all `parameters`. The second returns false if the update must be skipped.
  void begin_inspection(const TensorList& parameters);
  bool finish_inspection();
  void accept_gradients();

  [[nodiscard]] State state();
  /// Throws if loading `state` under this strategy would lose training. It reads only `numbers`.
  void check_loadable(const State& state) const;
  void load(const State& state);
  [[nodiscard]] std::optional<Rows> own_rows(std::size_t parameter) const;

  [[nodiscard]] const Strategy& strategy() const { return context_.strategy; }
  [[nodiscard]] const GroupPtr& group() const { return group_; }
  [[nodiscard]] bool has_stages() const { return !stages_.empty(); }
  /// It may wait for the accelerator.
  [[nodiscard]] double loss_scale() const;
  /// Multiplies the loss by the scale in at least float32, since a half type could overflow.
  [[nodiscard]] at::Tensor scaled(const at::Tensor& loss) const;
  [[nodiscard]] at::Device device() const { return context_.parameters.at(0).device(); }
  [[nodiscard]] at::ScalarType autocast_type() const;
  [[nodiscard]] std::vector<std::string> checkpoints() const;

 private:
  enum class Batch : std::uint8_t { kOpen, kDue, kWithoutUpdate };

  void check_same_on_all_ranks();
  void reduce();
  void reduce_and_inspect(bool may_guess = false);
  [[nodiscard]] at::Tensor loss_factor() const;
  [[nodiscard]] bool scales_loss() const { return loss_factor().defined(); }
  void broadcast_buffers();
  [[nodiscard]] GradientMarks marks() const { return gradient_marks(context_.parameters); }

  GroupPtr group_;
  UpdateContext context_;
  TrainingSetup setup_;
  Gradients gradients_;
  OptimizerReduction reduction_;
  FollowedTables tables_{context_};
  std::vector<NamedTensor> reduced_here_;
  std::vector<std::pair<std::string, std::unique_ptr<UpdateStage>>> stages_;

  Batch batch_ = Batch::kOpen;
  at::Tensor overflow_;                  ///< On the accelerator, while `batch_` is only a guess.
  GradientMarks prepared_;               ///< To notice a backward pass after `prepare`.
  std::optional<GradientMarks> scaled_;  ///< As the backward pass of a scaled loss left them.
  bool has_seen_loss_ = false;
  bool is_reduced_ = false;  ///< The batch has reached the reduction, even if it then overflowed.
  double clip_norm_ = 0;     ///< The last batch's limit, which `flush` applies too.
  double next_clip_norm_ = 0;
  std::int64_t pushes_before_;  ///< Backward passes' own pushes to tables, up to the last update.
  std::int64_t pushes_in_update_ = 0;
};

/// Whether a part of `state` differs between ranks, even if this rank's part is empty.
bool is_partly_own(const UpdatePipeline::State& state);

/// Checks the tracked optimizers for `job.steps`. Returns the index of the optimizer whose loss
/// scale applies to all, or nothing if none uses amp.
std::optional<std::size_t> scaler_for_steps(const std::vector<UpdatePipeline*>& pipelines);

}  // namespace convoy::train
