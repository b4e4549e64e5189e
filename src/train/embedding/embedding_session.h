#pragma once

// A trainer's side of the parameter servers, which both languages' modules share.

#include <ATen/core/Tensor.h>
#include <convoy/ps_client.h>
#include <unistd.h>

#include <future>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "train/reduce/replica.h"

namespace convoy::train {

/// Connects to the parameter servers, if this is a trainer of a job that has any. The trainer tells
/// the servers that it has finished when the process exits.
void join_servers(std::chrono::milliseconds timeout);
/// Disconnects. With `has_failed`, the servers do not count this trainer as finished.
void leave_servers(bool has_failed = false);
void run_server(const ps::ServerOptions& options);

/// Runs the trainers' barrier at the servers. Returns false if the job has no servers. Call it
/// before any other collective, since a trainer that is blocked in a collective would hold up the
/// trainers that still have gradients to push.
bool meet_at_servers();

/// Gathers the gradients of a backward pass into one step, and holds the prefetched batches.
class EmbeddingSession {
 public:
  using ListTensors = std::function<std::vector<NamedTensor>()>;

  static constexpr std::size_t kMaxPrefetches = 4;  ///< Per table. Older prefetches are dropped.

  /// A process that runs alone gets a server of its own.
  static EmbeddingSession& get();
  /// Null if this process has no servers so far.
  static EmbeddingSession* find();

  explicit EmbeddingSession(const ps::ClientOptions& options) : client_(options) {}

  [[nodiscard]] const ps::Client& client() const { return client_; }

  /// Creates a module's table. Throws if a table of this name was given other options.
  void create_table(const std::string& table, std::int64_t dim, const ps::TableOptions& options);

  at::Tensor lookup(const std::string& table, std::int64_t dim, const at::Tensor& keys,
                    bool training);
  void prefetch(const std::string& table, std::int64_t dim, const at::Tensor& keys, bool training);

  /// Marks the start of a forward pass. Returns whether a push will follow, which requires
  /// gradients to be enabled.
  bool begin_forward(bool training);
  /// From within a backward pass. `gradient` is called at its end, once for each table.
  void add_dense(const std::string& table, std::function<at::Tensor()> gradient);
  /// Adam and AdaGrad hardly depend on the scale of their gradients, but SGD does.
  void note_optimizer(const std::string& table, const ps::TableOptions& options);
  /// Makes the backward pass of this loss throw before it pushes to a table with SGD.
  void refuse_pushes_from(const at::Tensor& scaled_loss);
  /// How many backward passes of this process have pushed.
  static std::int64_t pushes_so_far();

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
  void while_resuming(const std::function<void()>& load);
  [[nodiscard]] bool is_resuming() const { return is_resuming_; }

 private:
  struct Pull {
    std::string table;
    std::int64_t dim;
    at::Tensor keys;
    bool create;
    std::future<at::Tensor> rows;  ///< Not valid while it waits for the running step's push.
    std::int64_t changes = 0;      ///< The client's count of changes when the pull started.
  };
  struct Sparse {
    std::string table;
    at::Tensor keys;
    at::Tensor gradient;
  };

  [[nodiscard]] at::Tensor fetch(const Pull& pull) const;
  void start(Pull& pull) const;
  [[nodiscard]] bool needs_fresh_rows() const;
  void push_after_backward();
  void check_push(const std::string& table) const;
  void finish_step();

  ps::Client client_;
  std::mutex mutex_;  ///< An accelerator's backward pass runs on another thread.
  std::list<Pull> prefetches_;
  std::vector<Sparse> sparse_;
  std::map<std::string, std::function<at::Tensor()>> dense_;
  std::map<std::string, std::string> specs_;                 ///< Of the modules' tables.
  std::map<std::string, std::vector<ListTensors>> modules_;  ///< By table.
  std::set<std::string> adaptive_tables_;
  bool is_in_step_ = false;
  bool is_resuming_ = false;
  std::atomic<std::int64_t> version_ = 0;
  std::atomic<std::int64_t> pushes_ = 0;
  std::atomic<int> scaled_backward_ = -1;  ///< The id of the last backward pass with a loss scale.
};

/// Throws unless `mode` is a valid mode for an embedding bag.
void check_bag_mode(const std::string& mode);

/// Reduces the result of a lookup as torch's EmbeddingBag does.
at::Tensor reduce_bags(const at::Tensor& rows, const std::optional<at::Tensor>& offsets,
                       const std::optional<at::Tensor>& weights, const std::string& mode);

/// Keys of any integer type as contiguous int64 on the CPU.
at::Tensor keys_on_host(const at::Tensor& keys);
at::Tensor floats_on_host(const at::Tensor& values);

template <typename T>
std::span<T> span_of(const at::Tensor& tensor) {
  return {static_cast<T*>(tensor.data_ptr()), static_cast<std::size_t>(tensor.numel())};
}

}  // namespace convoy::train
