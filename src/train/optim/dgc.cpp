// Deep gradient compression (Lin et al., 2018). Each rank applies momentum to its own gradient
// (u = m u + g) and adds that to what it has kept back (v += u). It sends the largest entries of
// each tensor's v, and clears them in both. The mean of what was sent is the update.
//
// Before the ramp-up all of u is sent and none is cleared, which is plain SGD with momentum.

#include <cmath>

#include "base/text.h"
#include "train/compat/gradient_type.h"
#include "train/optim/tensors.h"

namespace convoy::train {
namespace {

class Dgc : public UpdateStage {
 public:
  using UpdateStage::UpdateStage;

  void follow_parameters() override { memories_.resize(context_.parameters.size()); }

  [[nodiscard]] double share_of_norm() const override {
    return 1 / std::sqrt(context_.exchange.size());
  }

  void update(const std::function<void()>& /*next*/) override {
    const std::vector<GroupSettings> groups = context_.inner.groups();
    const std::vector<std::size_t> used = used_anywhere();
    TensorList directions;
    directions.reserve(used.size());
    for (const std::size_t index : used)
      directions.push_back(with_momentum(index, groups[context_.group_of[index]]));
    if (steps_ < configs_.rampup_begin_step) {
      for (at::Tensor& direction : directions) direction = direction.clone();
      average_over_ranks(context_.exchange, directions);
    } else if (!used.empty()) {
      exchange_largest(used, directions);
    }
    for (std::size_t i = 0; i < used.size(); ++i) {
      const at::Tensor& parameter = context_.parameters[used[i]];
      parameter.sub_(directions[i].view(parameter.sizes()),
                     setting(groups[context_.group_of[used[i]]], "lr"));
    }
    ++steps_;
  }

  StageState state() override {
    StageState state{{{kUnapplied, steps_}}};
    for (std::size_t index = 0; index < memories_.size(); ++index) {
      if (!memories_[index].defined()) continue;
      state.own[concat("momentum_and_residual.", index)] = memories_[index];
    }
    return state;
  }

  void load(const StageState& state) override {
    steps_ = static_cast<std::int64_t>(number_in(state, kUnapplied));
    for (std::size_t index = 0; index < memories_.size(); ++index) {
      const at::Tensor like = context_.parameters[index].new_empty({1, 1});
      memories_[index] =
          own_copy(state, concat("momentum_and_residual.", index),
                   like.expand({2, context_.parameters[index].numel()}), memory_type(index));
    }
    if (state.numbers.contains(kUnapplied)) return;
    const auto plain = context_.inner.state();  // Saved without dgc, so take over SGD's momentum.
    for (std::size_t index = 0; index < memories_.size(); ++index) {
      const auto found = plain[index].find("momentum_buffer");
      if (found == plain[index].end()) continue;
      const at::Tensor momentum = found->second.to_dense().reshape(-1).to(memory_type(index));
      memories_[index] = at::stack({momentum, at::zeros_like(momentum)});
    }
  }

 private:
  [[nodiscard]] at::ScalarType memory_type(std::size_t index) const {
    const at::Tensor& parameter = context_.parameters[index];
    return at::promote_types(parameter.scalar_type(), gradient_type(parameter));
  }

  std::vector<std::size_t> used_anywhere() {
    std::vector<std::int32_t> flags(memories_.size());
    for (std::size_t index = 0; index < flags.size(); ++index) {
      const at::Tensor& gradient = context_.parameters[index].grad();
      flags[index] = gradient.defined() && gradient.numel() > 0 ? 1 : 0;
    }
    if (context_.exchange.size() > 1) flags = context_.exchange.maximum(flags);
    std::vector<std::size_t> used;
    for (std::size_t index = 0; index < flags.size(); ++index) {
      if (flags[index] != 0) used.push_back(index);
    }
    return used;
  }

  /// Returns the flattened update direction, which may alias the momentum buffer.
  at::Tensor with_momentum(std::size_t index, const GroupSettings& group) {
    const at::Tensor& parameter = context_.parameters[index];
    if (!memories_[index].defined())
      memories_[index] = parameter.new_zeros({2, parameter.numel()}, memory_type(index));
    at::Tensor gradient =
        parameter.grad().defined() ? parameter.grad().to_dense() : at::zeros_like(parameter);
    if (const double decay = setting(group, "weight_decay"); decay != 0)
      gradient = gradient.add(parameter, decay);
    gradient = gradient.reshape(-1);
    const double momentum = setting(group, "momentum");
    const at::Tensor velocity = memories_[index][0].mul_(momentum).add_(gradient);
    return setting(group, "nesterov") != 0 ? gradient.add(velocity, momentum) : velocity;
  }

  [[nodiscard]] std::int64_t entries_to_send(std::int64_t entries) const {
    const std::int64_t stages = std::ssize(configs_.sparsity);
    const std::int64_t stage =
        (steps_ - configs_.rampup_begin_step) * stages / configs_.rampup_step;
    const double density = 1 - configs_.sparsity[std::min(stage, stages - 1)];
    return std::clamp<std::int64_t>(std::llround(density * static_cast<double>(entries)), 1,
                                    entries);
  }

  /// Replaces each direction by the mean of what the ranks send of it.
  void exchange_largest(const std::vector<std::size_t>& used, TensorList& directions) {
    const at::Device device = directions[0].device();
    TensorList places;
    TensorList values;
    std::vector<std::int64_t> counts;
    for (std::size_t i = 0; i < used.size(); ++i) {
      const at::Tensor& memory = memories_[used[i]];
      const at::Tensor residual = memory[1].add_(directions[i]);
      counts.push_back(entries_to_send(residual.numel()));
      const at::Tensor largest = std::get<1>(residual.abs().topk(counts.back(), 0, true, false));
      values.push_back(residual.index_select(0, largest).to(device));
      places.push_back(largest.to(device, residual.numel() > INT32_MAX ? at::kLong : at::kInt));
      memory.index_fill_(1, largest, 0);
    }
    const TensorList all_places =
        at::stack(context_.exchange.gather(at::cat(places))).split(counts, 1);
    const TensorList all_values =
        at::stack(context_.exchange.gather(at::cat(values))).split(counts, 1);
    for (std::size_t i = 0; i < used.size(); ++i) {
      const at::Tensor sum = at::zeros_like(directions[i]);
      const at::Tensor shares = all_values[i].to(sum.options()) / context_.exchange.size();
      // Add rank by rank, since one call would add to a repeated index in an unspecified order.
      for (int rank = 0; rank < context_.exchange.size(); ++rank)
        sum.index_add_(0, all_places[i][rank].to(sum.device()), shares[rank]);
      directions[i] = sum;
    }
  }

  const DgcConfigs& configs_ = context_.strategy.dgc_configs;
  TensorList memories_;  ///< For each parameter, u and v as two rows.
  std::int64_t steps_ = 0;
};

const bool kHasDgc = register_stage<Dgc>("dgc");

}  // namespace
}  // namespace convoy::train
