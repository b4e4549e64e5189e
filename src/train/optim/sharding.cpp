// Stage 1 of ZeRO. Each rank has the wrapped optimizer update only its own rows of each parameter,
// so that it makes state only for those, and then sends them to the others.
//
// A rank with no rows of a parameter still steps it, as an empty tensor. So all ranks have the same
// keys and step counts, and the state's tensors are shards of those of a plain optimizer.

#include <numeric>

#include "base/error.h"
#include "train/optim/tensors.h"
#include "train/reduce/all_gather.h"
#include "train/state/save_overrides.h"

namespace convoy::train {
namespace {

class Sharding : public UpdateStage {
 public:
  using UpdateStage::UpdateStage;

  void follow_parameters() override {
    const std::size_t first = bounds_.size();
    bounds_.resize(context_.parameters.size());
    for (const bool is_trained : {true, false}) share_out(first, is_trained);
    cut_state();
  }

  [[nodiscard]] std::optional<Rows> own_rows(std::size_t parameter) const override {
    if (parameter >= bounds_.size() || bounds_[parameter].empty()) return std::nullopt;
    return rows_of(parameter, context_.exchange.rank());
  }

  void update(const std::function<void()>& next) override {
    overrides_.clear();
    std::vector<std::size_t> updated;
    {
      Substitution substitution;
      for (std::size_t index = 0; index < bounds_.size(); ++index) {
        const at::Tensor gradient = dense_gradient(context_, index, "sharding");
        if (!gradient.defined() || bounds_[index].empty()) continue;
        const at::Tensor& parameter = context_.parameters[index];
        const auto [first, count, whole] = *own_rows(index);
        substitution.put(parameter, parameter.variable_data().narrow(0, first, count),
                         gradient.narrow(0, first, count));
        updated.push_back(index);
      }
      next();
    }
    std::vector<TensorList> pieces(context_.exchange.size());
    for (int rank = 0; rank < context_.exchange.size(); ++rank) {
      for (const std::size_t index : updated) {
        const auto [first, count, whole] = rows_of(index, rank);
        if (count > 0) pieces[rank].push_back(context_.parameters[index].narrow(0, first, count));
      }
    }
    all_gather_in_place(context_.exchange, pieces);
  }

  StageState state() override {
    overrides_.clear();
    for_each_shard([&](std::size_t index, const at::Tensor& tensor) {
      overrides_.add(tensor, {tensor, own_rows(index)->first, own_rows(index)->whole});
    });
    return {};
  }

  void load(const StageState& /*state*/) override { cut_state(); }

 private:
  /// Vectorised kernels round a tensor's last few elements differently. Cutting at multiples of
  /// this many elements gives each element the result that it would have in the whole tensor.
  static constexpr std::int64_t kVectorElements = 64;

  /// Lays the parameters from `first` on end to end, and gives each rank an equal stretch.
  void share_out(std::size_t first, bool is_trained) {
    const std::int64_t ranks = context_.exchange.size();
    std::vector<std::size_t> members;
    std::int64_t total = 0;
    for (std::size_t index = first; index < bounds_.size() && ranks > 1; ++index) {
      const at::Tensor& parameter = context_.parameters[index];
      if (parameter.dim() == 0 || parameter.numel() == 0) continue;
      if (parameter.requires_grad() != is_trained) continue;
      members.push_back(index);
      total += parameter.numel();
    }
    std::int64_t before = 0;
    for (const std::size_t index : members) {
      const at::Tensor& parameter = context_.parameters[index];
      const std::int64_t rows = parameter.size(0);
      const std::int64_t width = parameter.numel() / rows;
      const std::int64_t alignment = kVectorElements / std::gcd(kVectorElements, width);
      for (std::int64_t rank = 0; rank < ranks; ++rank) {
        const std::int64_t row = (total * rank / ranks - before) / width;
        bounds_[index].push_back(
            row >= rows
                ? rows
                : std::clamp<std::int64_t>((row + alignment / 2) / alignment * alignment, 0, rows));
      }
      bounds_[index].push_back(rows);
      before += parameter.numel();
    }
  }

  [[nodiscard]] Rows rows_of(std::size_t parameter, int rank) const {
    const std::vector<std::int64_t>& bounds = bounds_[parameter];
    return {bounds[rank], bounds[rank + 1] - bounds[rank], bounds.back()};
  }

  void for_each_shard(const std::function<void(std::size_t, const at::Tensor&)>& action) const {
    const auto states = context_.inner.state();
    for (std::size_t index = 0; index < bounds_.size(); ++index) {
      for (const auto& [name, tensor] : states[index]) {
        if (!bounds_[index].empty() && tensor.dim() > 0) action(index, tensor);
      }
    }
  }

  /// Cuts optimizer state for whole parameters down to this rank's rows. Such state comes from a
  /// load, from earlier training, or from Adagrad's constructor.
  void cut_state() {
    overrides_.clear();
    for_each_shard([&](std::size_t index, const at::Tensor& tensor) {
      const auto [first, count, whole] = *own_rows(index);
      if (tensor.size(0) == count) return;
      if (tensor.size(0) != whole) {
        fail(ErrorKind::kMismatch, "sharding: the optimizer's state for '", context_.names[index],
             "' has ", tensor.size(0), " rows, which are neither all nor this rank's ", count);
      }
      tensor.set_data(tensor.narrow(0, first, count).clone());
    });
  }

  /// For each parameter, every rank's first row and then the end. None if all ranks update it.
  std::vector<std::vector<std::int64_t>> bounds_;
  SaveOverrides overrides_;
};

const bool kHasSharding = register_stage<Sharding>("sharding");

}  // namespace
}  // namespace convoy::train
