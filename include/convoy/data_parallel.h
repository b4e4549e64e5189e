#pragma once

#include <convoy/data_parallel_options.h>
#include <convoy/job.h>
#include <torch/nn/module.h>

#include <memory>
#include <utility>

namespace convoy {
namespace train {
class Reducer;
}

/// While this lives, backward passes only accumulate. The next one after it reduces the total.
class [[nodiscard]] NoSync {
 public:
  explicit NoSync(std::shared_ptr<train::Reducer> reducer);
  NoSync(NoSync&&) noexcept = default;
  NoSync& operator=(NoSync&&) = delete;
  ~NoSync();

 private:
  std::shared_ptr<train::Reducer> reducer_;
  bool was_synchronized_;
};

namespace detail {
std::shared_ptr<train::Reducer> make_reducer(torch::nn::Module& module,
                                             const DataParallelOptions& options,
                                             c10::intrusive_ptr<c10d::ProcessGroup> group);
void before_forward(train::Reducer& reducer, bool is_training);
}  // namespace detail

/// Averages a module's gradients over the ranks during every backward pass that reaches them, for
/// as long as this object or a copy of it lives.
///
/// All ranks construct it together, with the module on its device. They get rank 0's parameters
/// and buffers. Gradients become views into buckets, which the next pass overwrites. Each pass also
/// gives all ranks rank 0's buffers again.
template <typename Module>
class DataParallel {
 public:
  /// Without a group, the one of `convoy::init()` is used.
  explicit DataParallel(std::shared_ptr<Module> module, const DataParallelOptions& options = {},
                        c10::intrusive_ptr<c10d::ProcessGroup> process_group = {})
      : module_(std::move(module)),
        reducer_(detail::make_reducer(*module_, options, std::move(process_group))) {}

  explicit DataParallel(const torch::nn::ModuleHolder<Module>& module,
                        const DataParallelOptions& options = {},
                        c10::intrusive_ptr<c10d::ProcessGroup> process_group = {})
      : DataParallel(module.ptr(), options, std::move(process_group)) {}

  template <typename... Inputs>
  auto forward(Inputs&&... inputs) {
    detail::before_forward(*reducer_, module_->is_training());
    return module_->forward(std::forward<Inputs>(inputs)...);
  }

  template <typename... Inputs>
  auto operator()(Inputs&&... inputs) {
    return forward(std::forward<Inputs>(inputs)...);
  }

  NoSync no_sync() { return NoSync(reducer_); }

  /// The wrapped module, as in `model->parameters()` and `torch::save(model.module(), path)`.
  Module* operator->() const { return module_.get(); }
  [[nodiscard]] const std::shared_ptr<Module>& module() const { return module_; }

 private:
  std::shared_ptr<Module> module_;
  std::shared_ptr<train::Reducer> reducer_;
};

}  // namespace convoy
