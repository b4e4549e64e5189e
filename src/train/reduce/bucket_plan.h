#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace convoy::train {

struct PlanItem {
  std::size_t bytes;
  std::string kind;  ///< Only items of one kind, a type on a device, share a bucket.
  bool alone = false;
};

/// Groups gradients into buckets, given as indices, in the order in which they are reduced.
///
/// Items come in declaration order, and a bucket closes once it reaches its limit. Backward makes
/// the first layers' gradients last, when no computation is left to hide their reduction, so the
/// first bucket of each kind has the smaller limit and the order is reversed.
std::vector<std::vector<std::size_t>> plan_buckets(const std::vector<PlanItem>& items,
                                                   std::size_t limit, std::size_t first_limit);

}  // namespace convoy::train
