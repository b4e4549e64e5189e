#include "train/strategy/tensors.h"

#include "base/error.h"
#include "train/parallel/bucket_plan.h"
#include "train/state/captured.h"

namespace convoy::train {

void Substitution::put(const at::Tensor& tensor, const at::Tensor& values,
                       const at::Tensor& gradient) {
  originals_.push_back({tensor, tensor.variable_data(), tensor.grad()});
  tensor.set_data(values);
  if (tensor.requires_grad() || gradient.defined()) tensor.mutable_grad() = gradient;
}

// NOLINTNEXTLINE(bugprone-exception-escape): each tensor gets back what it had.
void Substitution::end() noexcept {
  for (; !originals_.empty(); originals_.pop_back()) {
    const auto& [tensor, values, gradient] = originals_.back();
    tensor.set_data(values);
    if (tensor.requires_grad() || gradient.defined()) tensor.mutable_grad() = gradient;
  }
}

void in_buckets(const TensorList& tensors, const std::function<void(const at::Tensor&)>& action) {
  constexpr std::size_t kBucketBytes = std::size_t{16} << 20;
  constexpr std::size_t kAloneBytes = std::size_t{1} << 20;  // Copying costs more than a call.
  std::vector<PlanItem> items;
  items.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    items.push_back({tensor.nbytes(), concat(tensor.dtype().name(), tensor.device().str()),
                     tensor.nbytes() >= kAloneBytes});
  }
  for (const auto& members : plan_buckets(items, kBucketBytes, kBucketBytes)) {
    if (members.size() == 1 && tensors[members[0]].is_contiguous()) {
      action(tensors[members[0]].detach().view(-1));
      continue;
    }
    TensorList parts;
    parts.reserve(members.size());
    for (const std::size_t member : members) parts.push_back(tensors[member].reshape(-1));
    const at::Tensor flat = at::cat(parts);
    action(flat);
    std::int64_t offset = 0;
    for (const std::size_t member : members) {
      const at::Tensor& tensor = tensors[member];
      tensor.copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
      offset += tensor.numel();
    }
  }
}

void average_over_ranks(Exchange& exchange, const TensorList& tensors) {
  if (exchange.size() == 1) return;
  in_buckets(tensors, [&](const at::Tensor& flat) {
    Exchange::finish(exchange.start_mean(flat, false), flat.device());
  });
}

at::Tensor norm_of(const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, std::nullopt, false,
                                at::promote_types(tensor.scalar_type(), at::kFloat));
}

const at::Tensor& dense_gradient(const Workbench& bench, std::size_t index, const char* name) {
  const at::Tensor& gradient = bench.parameters[index].grad();
  if (gradient.defined() && gradient.is_sparse()) {
    fail_invalid(name, " needs dense gradients, but that of '", bench.names[index],
                 "' is sparse. Give it to another optimizer, or make it dense");
  }
  return gradient;
}

at::Tensor own_copy(const UnitState& state, const std::string& name, const at::Tensor& like) {
  const auto found = state.own.find(name);
  if (found == state.own.end()) return {};
  const at::Tensor& stored = found->second;
  check_fits(name, like.sizes().vec(), like.scalar_type(), stored.sizes().vec(),
             stored.scalar_type());
  return at::empty_like(like).copy_(stored);
}

double number_in(const UnitState& state, const std::string& name, double otherwise) {
  const auto found = state.numbers.find(name);
  return found == state.numbers.end() ? otherwise : found->second;
}

}  // namespace convoy::train
