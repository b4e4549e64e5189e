#include "train/embedding/table_gradients.h"

#include <ATen/ops/empty.h>

#include "base/error.h"
#include "base/warn_once.h"
#include "ps/keys.h"

namespace convoy::train {
namespace {

constexpr std::int64_t kPassesBetweenSums = 16;
constexpr std::int64_t kPassesWorthAWarning = 1024;

TableGradient sum_of(const std::vector<const TableGradient*>& parts) {
  TableGradient sum = *parts[0];
  if (!sum.keys.defined()) {
    for (const TableGradient* part : std::span(parts).subspan(1))
      sum.values = sum.values.add(part->values);
    return sum;
  }
  std::vector<ps::Keys> keys;
  std::vector<const float*> values;
  for (const TableGradient* part : parts) {
    keys.emplace_back(span_of<ps::Key>(part->keys));
    values.push_back(part->values.const_data_ptr<float>());
  }
  ps::KeySet set;
  set.index(keys);
  const std::int64_t dim = sum.values.size(-1);
  sum.keys = at::empty({std::ssize(set.unique())}, sum.keys.options());
  std::ranges::copy(set.unique(), sum.keys.data_ptr<std::int64_t>());
  sum.values = at::empty({std::ssize(set.unique()), dim}, sum.values.options());
  ps::sum_by_key(set, keys, values, dim, sum.values.data_ptr<float>());
  return sum;
}

}  // namespace

std::vector<TableGradient> coalesce(const std::vector<TableGradient>& gradients) {
  std::map<std::string, std::vector<const TableGradient*>> by_table;
  for (const TableGradient& gradient : gradients) by_table[gradient.table].push_back(&gradient);
  std::vector<TableGradient> sums;
  sums.reserve(by_table.size());
  for (const auto& [table, parts] : by_table) sums.push_back(sum_of(parts));
  return sums;
}

std::vector<TableGradient> split_off(std::vector<TableGradient>& gradients,
                                     const std::set<std::string>& tables) {
  const auto found = std::ranges::stable_partition(
      gradients, [&](const TableGradient& gradient) { return !tables.contains(gradient.table); });
  std::vector<TableGradient> own(found.begin(), found.end());
  gradients.erase(found.begin(), found.end());
  return own;
}

void HeldGradients::add(std::vector<TableGradient> more) {
  const std::scoped_lock lock(mutex_);
  std::ranges::move(more, std::back_inserter(gradients));
  had_parameter_gradients_ = has_parameter_gradients();
  if (++passes % kPassesBetweenSums == 0) gradients = coalesce(gradients);
  if (passes != kPassesWorthAWarning) return;
  warn_once("the table '", gradients[0].table, "' has not been updated for ", passes,
            " backward passes, since it waits for the step of a DistributedOptimizer");
}

std::vector<TableGradient> HeldGradients::take() {
  const std::scoped_lock lock(mutex_);
  passes = 0;
  had_parameter_gradients_ = is_from_own_backward = false;
  return std::exchange(gradients, {});
}

std::vector<TableGradient> HeldGradients::give_up(const std::set<std::string>& wanted) {
  const std::scoped_lock lock(mutex_);
  return is_from_own_backward ? std::vector<TableGradient>() : split_off(gradients, wanted);
}

void HeldGradients::drop_if_cleared() {
  if (had_parameter_gradients_ && !has_parameter_gradients()) take();
}

bool HeldGradients::is_empty() {
  const std::scoped_lock lock(mutex_);
  return gradients.empty();
}

at::Tensor keys_on_host(const at::Tensor& keys) {
  if (!at::isIntegralType(keys.scalar_type(), false))
    fail_invalid("keys must be integers, not ", c10::toString(keys.scalar_type()));
  const bool is_unsigned = keys.scalar_type() == at::kUInt64;
  return (is_unsigned ? keys.view(at::kLong) : keys).to(at::kCPU, at::kLong).contiguous();
}

at::Tensor floats_on_host(const at::Tensor& values) {
  return (values.is_sparse() ? values.to_dense() : values)
      .detach()
      .to(at::kCPU, at::kFloat)
      .contiguous();
}

}  // namespace convoy::train
