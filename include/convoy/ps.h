#pragma once

// Modules whose parameters live on the job's parameter servers. A forward pass pulls what it needs,
// and each backward pass ends with one push of all their gradients. Under a DistributedOptimizer
// the push is a part of its update.

#include <convoy/ps_client.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

namespace convoy {
namespace train {
class DenseMirror;
}

namespace ps {

/// This trainer's client, which the modules use. A process that runs alone gets a server of its
/// own, on a thread.
Client client();

/// Like torch's, for any 64-bit key. Rows come as float32, on the device of the keys.
class EmbeddingImpl : public torch::nn::Module {
 public:
  EmbeddingImpl(std::string table, std::int64_t dim, const TableOptions& options = {});

  /// In evaluation mode, or without gradients, it makes no rows and pushes nothing.
  at::Tensor forward(const at::Tensor& keys);
  /// Starts to pull for a later `forward` of equal keys.
  void prefetch(const at::Tensor& keys);

  [[nodiscard]] const std::string& table() const { return table_; }
  [[nodiscard]] std::int64_t dim() const { return dim_; }
  [[nodiscard]] std::optional<std::int64_t> padding_idx() const { return padding_idx_; }

 private:
  std::string table_;
  std::int64_t dim_;
  std::optional<std::int64_t> padding_idx_;
};
TORCH_MODULE(Embedding);

/// Like each module's `prefetch` of its keys, with one round trip for all.
void prefetch(const std::vector<std::pair<const EmbeddingImpl*, at::Tensor>>& batches);

class EmbeddingBagImpl : public EmbeddingImpl {
 public:
  /// `mode` is "sum", "mean" or "max". With `include_last_offset`, offsets end with the number of
  /// keys.
  EmbeddingBagImpl(std::string table, std::int64_t dim, const TableOptions& options = {},
                   std::string mode = "mean", bool include_last_offset = false);

  /// A bag for each row of a matrix of keys, or from each of `offsets` into a vector of them.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  at::Tensor forward(const at::Tensor& keys, const at::Tensor& offsets = {},
                     const at::Tensor& per_sample_weights = {});

 private:
  std::string mode_;
  bool include_last_offset_;
};
TORCH_MODULE(EmbeddingBag);

namespace detail {
std::shared_ptr<train::DenseMirror> make_mirror(const std::string& table, torch::nn::Module& module,
                                                const TableOptions& options);
void before_forward(train::DenseMirror& mirror, bool training);
void refresh(train::DenseMirror& mirror);
void assign(train::DenseMirror& mirror);
}  // namespace detail

/// Trains a module's parameters as one dense table. They need no optimizer in this process.
///
/// All trainers construct it together, with the module on its device. The table starts with rank
/// 0's parameters.
template <typename Module>
class Dense {
 public:
  Dense(const std::string& table, std::shared_ptr<Module> module, const TableOptions& options = {})
      : module_(std::move(module)), mirror_(detail::make_mirror(table, *module_, options)) {}
  Dense(const std::string& table, const torch::nn::ModuleHolder<Module>& holder,
        const TableOptions& options = {})
      : Dense(table, holder.ptr(), options) {}

  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    detail::before_forward(*mirror_, module_->is_training());
    return module_->forward(std::forward<Arguments>(arguments)...);
  }
  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) {
    return forward(std::forward<Arguments>(arguments)...);
  }
  /// The module, with the parameters that the servers have now. Save this one.
  [[nodiscard]] const std::shared_ptr<Module>& module() const {
    detail::refresh(*mirror_);
    return module_;
  }
  Module* operator->() const { return module().get(); }
  /// Gives the servers the module's parameters, after they were loaded or set in this process.
  void assign() const { detail::assign(*mirror_); }

 private:
  std::shared_ptr<Module> module_;
  std::shared_ptr<train::DenseMirror> mirror_;
};

}  // namespace ps
}  // namespace convoy
