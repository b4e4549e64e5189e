#pragma once

#include <variant>

#include "recovery/step_decision.h"
#include "train/data/data_plan.h"
#include "train/reduce/replica_sum.h"
#include "train/reduce/sharded_sum.h"
#include "train/reduce/step_buffers.h"
#include "train/session/evaluation.h"
#include "train/session/replica_sync.h"
#include "train/session/reproducible_kernels.h"
#include "train/session/step_report.h"
#include "train/state/stop_signals.h"

namespace convoy::train {

class UpdatePipeline;

inline constexpr const char* kOtherParameters =
    "job.steps: the workers train different parameters. Freeze and unfreeze alike in every shard, "
    "and have at least as many shards as workers if a shard does so";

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
    std::optional<std::int64_t> max_steps;
    bool skip_non_finite = true;
    std::int64_t max_skipped_in_a_row = 10;
  };
  /// What the workers know of a step once its gradients are summed.
  struct Outcome {
    double loss = 0;  ///< The mean over the global batch.
    double grad_norm = 0;
    bool is_skipped = false;
  };
  /// How the core reaches the tracked modules and optimizers.
  struct Model {
    Tensors parameters;
    std::function<Tensors()> buffers;
    /// Seeds the language's own generators.
    std::function<void(std::uint64_t)> seed = [](std::uint64_t) {};
    std::optional<Sharding> sharding;  ///< Under FSDP2.
    /// Only for a language in which a module can put another tensor in a buffer's place.
    StepBuffers::Setter set_buffer = [](std::size_t, const at::Tensor&) {};

    [[nodiscard]] Tensors tensors() const {
      Tensors all = buffers();
      all.insert(all.end(), parameters.begin(), parameters.end());
      return all;
    }
  };

  StepLoop(std::unique_ptr<TrainingSession> session, const Options& options,
           std::shared_ptr<GroupMembership> membership, const GroupPtr& group, StateAdapter adapter,
           Model model);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop() { close(); }

  /// Begins the next step, or the last one again if it was dropped. False at the end. May throw
  /// AgreedStop.
  bool next();

  /// For when an optimizer has gained parameters. All workers list them in the same order.
  void set_parameters(Tensors parameters);

  /// Ends the running shard, and returns this worker's next non-empty shard, if any. Under FSDP2
  /// all workers must run equally many shards. So it also returns a shard that has no samples or is
  /// past the last, which the script runs on any samples, and which counts for nothing.
  std::optional<std::int64_t> next_shard();
  /// With streams, follows the reading of each shard. A shard may turn out to be empty.
  void note_record(StreamRecord record) { results_.back().record = std::move(record); }
  /// Seeds the random generators for that shard. Call it once the shard's data is loaded.
  void begin_shard();
  /// Notes a mean loss of the running shard. Returns the factor for its backward pass, or nothing
  /// if it needs none.
  std::optional<double> weigh(const at::Tensor& loss, std::optional<double> weight);
  /// See ShardedSum.
  void reduce_scatter(std::int64_t unit, const at::Tensor& output, const at::Tensor& input);

  /// A commit begins here. Returns true if the parameters now have the step's gradients, and false
  /// if the step was dropped. `scaler` is null without `amp`. `updated` are the parameters that
  /// count for the norm, or empty for all.
  bool reduce(UpdatePipeline* scaler, const Tensors& updated);
  /// Clips the gradients. Returns false if the step makes no update. `skip_if` may be empty.
  bool prepare_update(UpdatePipeline* scaler, std::optional<double> clip_norm,
                      const std::function<bool()>& skip_if);
  /// After the optimizers' update, if there is one.
  void finish_commit();

  /// Between steps. `run_batch` gets the range of a batch's samples.
  Metrics evaluate(std::int64_t samples, std::int64_t batch,
                   const std::function<Evaluation::Batch(std::int64_t, std::int64_t)>& run_batch);
  /// Asks to load the tracked state from the checkpoint of that step or name, before the next step.
  void roll_back(const std::variant<std::int64_t, std::string>& target);

  void close();

  [[nodiscard]] const DataPlan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t index() const { return index_; }
  [[nodiscard]] std::int64_t first_index() const { return first_index_; }
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  [[nodiscard]] std::int64_t first_epoch() const { return first_epoch_; }
  [[nodiscard]] std::int64_t steps_in_epoch() const { return steps_in_epoch_; }
  [[nodiscard]] std::int64_t epochs() const { return options_.epochs; }
  [[nodiscard]] const StepState& state() const { return state_; }
  [[nodiscard]] TrainingSession& session() const { return *session_; }
  /// This worker has every `shard_stride`-th of these shards.
  [[nodiscard]] Span own_shards() const { return own_; }
  [[nodiscard]] std::int64_t shard_stride() const {
    return sharded_sum_ ? membership_->assignment().size : 1;
  }
  [[nodiscard]] const std::optional<Outcome>& outcome() const { return outcome_; }
  [[nodiscard]] bool is_closed() const { return stage_ == Stage::kClosed; }

 private:
  enum class Stage : std::uint8_t { kBetweenSteps, kInStep, kClosed };
  struct ShardResult {
    double weight = 0;
    at::Tensor loss;
    StreamRecord record;
  };

  void settle();
  void regroup(bool may_save);
  void follow_requests();
  void follow_decision();
  [[nodiscard]] bool is_done() const;
  void end_together();
  [[noreturn]] void leave(int signal, bool may_save);
  void begin_step();
  void end_shard();
  [[nodiscard]] std::int64_t samples_in_shard() const;
  GradientSum& sum() {
    return sharded_sum_ ? static_cast<GradientSum&>(*sharded_sum_) : *replica_sum_;
  }
  void ensure_sum();
  std::vector<recovery::StepVote> exchange(UpdatePipeline* scaler);
  StepReport own_report();
  StepResult own_result();
  void check_parameters(const std::vector<StepReport>& reports) const;
  [[nodiscard]] bool shard_counts() const;
  void sum_gradients(const std::vector<StepReport>& reports);
  /// Returns a value for each shard, from the ranks' lists of their own shards' values.
  template <typename Message, typename Value>
  std::vector<Value> by_shard(const std::vector<Message>& messages,
                              std::vector<Value> Message::* field) const;
  void report_bad_step() const;
  [[nodiscard]] std::vector<at::Device> accelerators() const;
  void seed(std::int64_t shard) const;
  void clear_gradients();

  std::unique_ptr<TrainingSession> session_;
  Options options_;
  DataPlan plan_;
  std::shared_ptr<GroupMembership> membership_;
  Model model_;
  GroupPtr group_;  ///< Only under FSDP2.
  StepState state_;
  ReplicaSync sync_;
  std::unique_ptr<ReplicaSum> replica_sum_;
  std::optional<ShardedSum> sharded_sum_;
  std::uint64_t summed_parameters_ = 0;  ///< A checksum of which parameters `replica_sum_` has.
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
  std::int64_t epoch_ = 0;
  std::int64_t first_epoch_ = 0;
  std::int64_t steps_in_epoch_ = 0;
  Dealing dealing_;
  Span own_;
  std::int64_t shard_ = 0;  ///< The running shard, or else the next one.
  bool has_begun_shards_ = false;
  bool is_in_shard_ = false;
  std::vector<ShardResult> results_;  ///< Of the shards so far.
  Tensors updated_;
  at::Tensor norm_;
  std::vector<double> shard_losses_;  ///< Weighted, of all shards.
  std::vector<StreamRecord> records_;
  std::optional<Outcome> outcome_;  ///< Nothing if the last step was dropped.
  std::int64_t evaluations_ = 0;    ///< Since the step began.
  double total_weight_ = 0;
  double busy_before_;  ///< TimeAccounting::busy() at the last commit.
};

}  // namespace convoy::train
