#include "ps/gradient_mean.h"

#include <algorithm>

namespace convoy::ps {

GradientMean::GradientMean(std::span<const Update* const> updates, std::size_t count,
                           std::size_t dim, const Parallel& parallel)
    : table_(updates[0]->table) {
  struct StripeSum {
    std::vector<Keys> keys;
    std::vector<const float*> values;
    KeySet set;
    std::size_t first = 0;
  };
  // Every stripe on its own, so that the result is in the order of a request.
  std::vector<StripeSum> sums(kMaxStripes);
  std::size_t floats = 0;
  for (const Update* update : updates) {
    const Stripes stripes(update->keys, kMaxStripes);
    for (std::size_t stripe = 0; stripe < kMaxStripes; ++stripe) {
      const Keys own = stripes.part(update->keys, stripe);
      if (own.empty()) continue;
      sums[stripe].keys.push_back(own);
      sums[stripe].values.push_back(update->values.data() + stripes.first(stripe) * dim);
    }
    floats += update->values.size();
  }
  std::erase_if(sums, [](const StripeSum& sum) { return sum.keys.empty(); });
  parallel.run(sums.size(), floats, [&](std::size_t i) { sums[i].set.index(sums[i].keys); });
  for (StripeSum& sum : sums) {
    sum.first = keys_.size();
    keys_.insert(keys_.end(), sum.set.unique().begin(), sum.set.unique().end());
  }
  values_.resize(keys_.size() * dim);
  const float share = 1 / static_cast<float>(count);
  parallel.run(sums.size(), floats, [&](std::size_t i) {
    const StripeSum& sum = sums[i];
    const std::span own(&values_[sum.first * dim], sum.set.unique().size() * dim);
    sum_by_key(sum.set, sum.keys, sum.values, dim, own.data());
    for (float& value : own) value *= share;
  });
}

void GradientMean::scale(float factor) {
  for (float& value : values_) value *= factor;
}

}  // namespace convoy::ps
