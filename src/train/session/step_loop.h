#pragma once

#include "recovery/step_decision.h"
#include "train/reduce/gradient_sum.h"
#include "train/reduce/step_buffers.h"
#include "train/session/replica_state.h"
#include "train/session/reproducible_kernels.h"
#include "train/session/step_report.h"
#include "train/state/stop_signals.h"

namespace convoy::train {

class UpdatePipeline;

/// The core of `job.steps`, in both languages.
///
/// State changes only after a complete reduction, and is sent or saved only inside `next`, when the
/// script's code after the commit has run.
class StepLoop {
 public:
  using Tensors = std::vector<at::Tensor>;

  struct Options {
    DataPlan::Settings data;
    std::int64_t epochs = 1;  ///< Below 0: no end.
    int threads = 1;
    bool deterministic = true;
    std::optional<double> save_interval;
  };
  /// How the core reaches the tracked modules and optimizers.
  struct Model {
    Tensors parameters;
    std::function<Tensors()> buffers;
    /// Seeds the language's own generators.
    std::function<void(std::uint64_t)> seed = [](std::uint64_t) {};
  };

  StepLoop(std::unique_ptr<TrainingSession> session, const Options& options,
           std::shared_ptr<GroupMembership> membership, StateAdapter adapter, Model model);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop() { close(); }

  /// Begins the next step, or the last one again if it was dropped. False at the end. May throw
  /// AgreedStop.
  bool next();

  /// For when an optimizer has gained parameters. All workers list them in the same order.
  void set_parameters(Tensors parameters);

  /// Ends the running shard, and returns this worker's next non-empty shard, if any.
  std::optional<std::int64_t> next_shard();
  /// Seeds the random generators for that shard. Call it once the shard's data is loaded.
  void begin_shard();
  /// Notes a mean loss of the running shard, and returns the factor for its backward pass.
  double weigh(const at::Tensor& loss, std::optional<double> weight);

  /// The first half of a commit, before the optimizer's update. Returns true if the parameters now
  /// have the step's gradients, and false if the step was dropped. It begins the inspection of
  /// `scaler`, which is null without `amp`.
  bool reduce(UpdatePipeline* scaler);
  /// The second half of a commit, after the optimizer's update.
  void finish_commit();

  void close();

  [[nodiscard]] const DataPlan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t index() const { return index_; }
  [[nodiscard]] std::int64_t first_index() const { return first_index_; }
  [[nodiscard]] std::int64_t epochs() const { return options_.epochs; }
  [[nodiscard]] Span own_shards() const { return own_; }
  /// The mean over the global batch, once the step is committed.
  [[nodiscard]] std::optional<double> loss() const { return loss_; }
  [[nodiscard]] bool is_closed() const { return stage_ == Stage::kClosed; }

 private:
  enum class Stage : std::uint8_t { kBetweenSteps, kInStep, kClosed };
  struct ShardResult {
    double weight = 0;
    at::Tensor loss;
  };

  bool settle();
  bool follow_decision();
  bool end_together();
  [[noreturn]] void leave(int signal);
  void begin_step();
  void end_shard();
  void ensure_sum();
  bool exchange(UpdatePipeline* scaler, std::vector<recovery::StepVote>& votes);
  StepReport own_report();
  StepResult own_result();
  void sum_gradients(const std::vector<StepReport>& reports);
  void seed(std::int64_t shard) const;
  void clear_gradients();

  std::unique_ptr<TrainingSession> session_;
  Options options_;
  DataPlan plan_;
  std::shared_ptr<GroupMembership> membership_;
  Model model_;
  ReplicaState state_;
  std::optional<GradientSum> sum_;
  std::uint64_t summed_parameters_ = 0;  ///< A checksum of which parameters `sum_` has.
  StepBuffers buffers_;
  std::optional<ReproducibleKernels> kernels_;

  Stage stage_ = Stage::kBetweenSteps;
  bool is_synchronized_ = false;
  bool has_told_of_standing_by_ = false;
  bool has_finished_ = false;
  recovery::StepDecision decision_;  ///< Made at the last commit, and kept until the next step.
  TimePoint compare_at_;
  std::int64_t steps_before_;
  std::int64_t steps_here_ = 0;

  std::int64_t index_ = 0;
  std::int64_t first_index_ = -1;
  Span own_;
  std::int64_t shard_ = 0;  ///< The running shard, or else the next one.
  bool has_begun_shards_ = false;
  bool is_in_shard_ = false;
  std::vector<ShardResult> results_;
  std::optional<double> loss_;
  double total_weight_ = 0;
  double busy_before_;  ///< TimeAccounting::busy() at the last commit.
};

}  // namespace convoy::train
