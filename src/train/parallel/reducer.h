#pragma once

#include <convoy/data_parallel_options.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "train/parallel/autograd_hooks.h"
#include "train/parallel/buckets.h"

namespace convoy::train {

/// Keeps the gradients of a model's replicas equal: the core of DataParallel in both languages.
///
/// A *pass* is one reduction of all gradients. Every rank sends every bucket in every pass,
/// whatever its own backward produced, and then they compare which parameters had gradients. So a
/// mistake on one rank is the same error on all, and none is left waiting.
class Reducer {
 public:
  enum class Trigger : std::uint8_t {
    kBackward,  ///< Each backward that reaches a parameter is a pass, overlapped with it.
    kCall,      ///< `reduce` is a pass, over the gradients that exist.
  };

  /// Checks that the ranks have the same model, and gives them rank 0's values.
  Reducer(Replica replica, GroupPtr group, const DataParallelOptions& options, Trigger trigger);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  /// The Reducer whose backward hooks answer for this parameter, if there is one.
  static Reducer* hooked_on(const at::Tensor& parameter);

  /// From now on no Reducer of this process communicates. `job.steps` sums gradients itself, and
  /// the ranks of their groups may be gone.
  static void retire_all();
  static bool are_retired();

  /// Follows parameters that were unfrozen, moved or converted since the last call.
  void before_forward();
  void reduce();
  /// Reduces what backward passes have only accumulated, if there is any.
  void reduce_accumulated();

  /// While off, backward only accumulates. Returns the setting before.
  bool set_synchronized(bool on) { return synchronized_.exchange(on); }

  /// It holds for as long as the caller keeps it.
  void set_traffic(const std::shared_ptr<const Traffic>& traffic);

  [[nodiscard]] const GroupPtr& group() const { return exchange_.group(); }
  [[nodiscard]] const std::vector<NamedTensor>& parameters() const { return replica_.parameters; }

 private:
  struct Slot {
    std::unique_ptr<GradientHook> hook;
    bool has_contribution = false;  ///< A backward gave it a gradient since the last pass.
    bool is_put = false;
    at::Tensor untouched;  ///< What to restore if no rank turns out to have used it.
  };

  void arrange();
  [[nodiscard]] const NamedTensor* first_out_of_date() const;
  void on_gradient(std::size_t index);
  void begin_pass();
  void put(std::size_t index);
  void end_pass();
  void apply_usage(const std::vector<std::int32_t>& usage);
  void guarded(const std::function<void()>& action);

  Replica replica_;
  DataParallelOptions options_;
  Trigger trigger_;
  Exchange exchange_;
  std::atomic<bool> synchronized_ = true;

  std::mutex mutex_;                  ///< Each device's hooks run on a thread of its own.
  std::vector<NamedTensor> trained_;  ///< The parameters that have ever needed a gradient.
  std::vector<bool> is_trained_;      ///< By index in the replica.
  std::vector<Slot> slots_;           ///< By index in `trained_`.
  std::optional<Buckets> buckets_;
  std::weak_ptr<const Traffic> traffic_;
  bool in_pass_ = false;
  std::int64_t passes_ = 0;
  std::exception_ptr failure_;
};

}  // namespace convoy::train
