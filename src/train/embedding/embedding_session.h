#pragma once

// A trainer's side of the parameter servers, which both languages' modules share.

#include "train/embedding/prefetches.h"
#include "train/reduce/replica.h"

namespace convoy::ps {
struct RecoveryOptions;
struct PushHeader;
}  // namespace convoy::ps

namespace convoy::train {

/// A module's table.
struct TableUse {
  std::string table;
  std::int64_t dim = 0;
  std::optional<std::int64_t> padding_idx;
  bool training = false;
};

/// Gathers the gradients of a backward pass. It pushes them as one step, unless an optimizer holds
/// them for its update.
class EmbeddingSession {
 public:
  using ListTensors = std::function<std::vector<NamedTensor>()>;

  static EmbeddingSession& open(const ps::ClientOptions& options,
                                const ps::RecoveryOptions& recovery);
  /// A process that runs alone gets a server of its own.
  static EmbeddingSession& get();
  /// Null if this process has no servers so far.
  static EmbeddingSession* find();

  explicit EmbeddingSession(ps::Client client) : client_(std::move(client)) {}

  [[nodiscard]] const ps::Client& client() const { return client_; }

  /// Creates a module's table. Throws if a table of this name was given other options.
  void create_table(const std::string& table, std::int64_t dim, ps::TableOptions options);

  at::Tensor lookup(const TableUse& use, const at::Tensor& keys);
  void prefetch(const std::vector<std::pair<TableUse, at::Tensor>>& batches);

  /// Marks the start of a forward pass. Returns whether a push will follow, which requires
  /// gradients to be enabled.
  bool begin_forward(bool training);
  /// From within a backward pass. `gradient` is called at its end, once for each table.
  void add_dense(const std::string& table, std::function<at::Tensor()> gradient);

  /// While it lives, `holder` gets the gradients of its tables. Of several, the newest does.
  void add_holder(const std::shared_ptr<HeldGradients>& holder);
  /// `holder` gets all tables' gradients from the backward pass of this loss, divided by `scale`.
  void hold_backward_of(const at::Tensor& loss, const std::shared_ptr<HeldGradients>& holder,
                        const at::Tensor& scale);
  /// Moves the gradients of `holder`'s tables to it from other holders, so that whichever optimizer
  /// steps first updates them.
  void collect_for(HeldGradients& holder);
  /// Whether some holder has gradients, which a checkpoint would lose.
  [[nodiscard]] bool holds_gradients();

  /// As Client::State::push.
  double push(const ps::PushHeader& header, const std::vector<TableGradient>& gradients);
  /// How many steps this process has pushed.
  static std::int64_t pushes_so_far();
  /// How many of them a backward pass has pushed, with no optimizer.
  static std::int64_t direct_pushes_so_far();

  /// Registers what a module of `table` holds outside the table, for the loops' checkpoints. Once
  /// the module is destroyed, `list` must return nothing.
  void add_module(const std::string& table, ListTensors list);
  /// Returns the tensors registered by `add_module`. Each name consists of the table, the module's
  /// index among that table's modules, and the tensor's own name.
  [[nodiscard]] std::vector<NamedTensor> module_tensors();

  /// Grows with each push, barrier and load.
  [[nodiscard]] std::int64_t version() const;
  /// Records that the tables' rows may have changed.
  void note_change();

  /// Runs `load` with `is_resuming` set. A loop's checkpoint restores the tables themselves, so the
  /// values that `load` puts into modules must not be written to the tables.
  void while_resuming(const std::function<void()>& load, bool is_new_run);
  [[nodiscard]] bool is_resuming() const { return is_resuming_; }
  [[nodiscard]] bool is_beginning_run() const { return is_resuming_ && is_new_run_; }

 private:
  /// The last backward pass that went through an optimizer.
  struct HeldBackward {
    int id = -1;
    std::weak_ptr<HeldGradients> holder;
    double scale = 1;
  };

  [[nodiscard]] bool needs_fresh_rows() const;
  /// Call it with the lock.
  void drop_cleared_gradients();
  /// The newest first, without the gradients that the script has cleared. Call it with the lock.
  std::vector<std::shared_ptr<HeldGradients>> live_holders();
  void finish_after_backward();
  void finish_backward();
  /// Returns the gradients that no optimizer holds.
  std::vector<TableGradient> hand_to_holders(std::vector<TableGradient> gradients);

  ps::Client client_;
  std::mutex mutex_;  ///< An accelerator's backward pass runs on another thread.
  Prefetches prefetches_{client_};
  std::vector<TableGradient> sparse_;
  std::map<std::string, std::function<at::Tensor()>> dense_;
  std::map<std::string, std::string> specs_;                 ///< Of the modules' tables.
  std::map<std::string, std::vector<ListTensors>> modules_;  ///< By table.
  std::vector<std::weak_ptr<HeldGradients>> holders_;
  HeldBackward held_backward_;
  bool is_in_step_ = false;
  bool is_under_float16_ = false;
  bool is_resuming_ = false;
  bool is_new_run_ = false;
  std::atomic<std::int64_t> version_ = 0;
  std::atomic<std::int64_t> pushes_ = 0;
  std::atomic<std::int64_t> direct_pushes_ = 0;
};

}  // namespace convoy::train
