#include "train/optim/sync_batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include "base/error.h"
#include "train/reduce/exchange.h"

namespace convoy::train {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// One row for each rank, in doubles.
at::Tensor rows_of_all_ranks(const GroupPtr& group, const at::Tensor& own) {
  return at::stack(Exchange(group, own.device()).gather(own)).to(at::kDouble);
}

/// Samples, channels, and the rest, in at least float32.
at::Tensor by_channel(const at::Tensor& tensor) {
  return (tensor.dim() == 2 ? tensor.unsqueeze(2) : tensor.flatten(2))
      .to(at::promote_types(tensor.scalar_type(), at::kFloat));
}

struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
  double count = 0;
};

Statistics statistics_of_all_ranks(const GroupPtr& group, const at::Tensor& input) {
  const at::Tensor values = by_channel(input);
  const std::int64_t channels = input.size(1);
  at::Tensor mean = values.new_zeros({channels});
  at::Tensor variance = mean;
  if (values.numel() > 0) std::tie(mean, variance) = at::batch_norm_update_stats(values, {}, {}, 0);
  const at::Tensor count = values.new_full({1}, values.size(0) * values.size(2));
  const variable_list all =
      rows_of_all_ranks(group, at::cat({mean, variance, count})).split(channels, 1);
  const double total = all[2].sum().item<double>();
  if (total <= 1)
    fail_invalid("sync_batch_norm needs more than one value for each channel, over all ranks");
  const at::Tensor shares = all[2] / total;
  mean = (all[0] * shares).sum(0);
  variance = ((all[1] + (all[0] - mean).square()) * shares).sum(0);
  return {mean.to(values.scalar_type()), variance.to(values.scalar_type()), total};
}

/// Normalises by statistics that all ranks' inputs have gone into.
struct NormaliseTogether : torch::autograd::Function<NormaliseTogether> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias,
                            const Statistics& statistics, double epsilon, const GroupPtr& group) {
    context->save_for_backward(
        {input, weight, statistics.mean, (statistics.variance + epsilon).rsqrt()});
    context->saved_data["count"] = statistics.count;
    context->saved_data["group"] = c10::IValue::make_capsule(group);
    if (input.numel() == 0) return at::empty_like(input);
    return std::get<0>(at::native_batch_norm(input, weight, bias, statistics.mean,
                                             statistics.variance, false, 0, epsilon));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (at::GradMode::is_enabled()) fail_invalid("sync_batch_norm has no second derivative");
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor scale = saved[3].unsqueeze(1);
    const at::Tensor normal = (by_channel(input) - saved[2].unsqueeze(1)).mul_(scale);
    const at::Tensor gradient = by_channel(gradients[0]);
    const std::vector<std::int64_t> others{0, 2};
    const at::Tensor sums = at::stack({gradient.sum(others), (gradient * normal).sum(others)});
    const auto group = c10::static_intrusive_pointer_cast<c10d::ProcessGroup>(
        context->saved_data["group"].toCapsule());
    const at::Tensor means =
        (rows_of_all_ranks(group, sums).sum(0) / context->saved_data["count"].toDouble())
            .to(sums.scalar_type())
            .unsqueeze(2);
    normal.mul_(-means[1]).add_(gradient).sub_(means[0]).mul_(scale * saved[1].unsqueeze(1));
    return {normal.reshape(input.sizes()).to(input.scalar_type()), sums[1], sums[0], {}, {}, {}};
  }
};

}  // namespace

at::Tensor sync_batch_norm(const GroupPtr& group, const BatchNormCall& call) {
  const Statistics statistics = statistics_of_all_ranks(group, call.input.detach());
  if (call.running_mean.defined()) {
    const at::NoGradGuard no_grad;
    const at::Tensor unbiased = statistics.variance * (statistics.count / (statistics.count - 1));
    // As in torch's kernels, this does not count as a change to a tensor that a graph may hold.
    call.running_mean.variable_data().mul_(1 - call.momentum).add_(statistics.mean, call.momentum);
    call.running_var.variable_data().mul_(1 - call.momentum).add_(unbiased, call.momentum);
  }
  const at::Tensor& like = statistics.mean;
  return NormaliseTogether::apply(
      call.input, call.weight.defined() ? call.weight.to(like.scalar_type()) : at::ones_like(like),
      call.bias.defined() ? call.bias.to(like.scalar_type()) : at::zeros_like(like), statistics,
      call.epsilon, group);
}

}  // namespace convoy::train
