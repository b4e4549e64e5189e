#include "train/reduce/bucket_plan.h"

#include <algorithm>
#include <map>
#include <optional>

namespace convoy::train {

std::vector<std::vector<std::size_t>> plan_buckets(const std::vector<PlanItem>& items,
                                                   std::size_t limit, std::size_t first_limit) {
  struct Filling {
    std::optional<std::size_t> bucket;
    std::size_t bytes = 0;
    bool first = true;
  };
  std::map<std::string, Filling> by_kind;
  std::vector<std::vector<std::size_t>> buckets;
  for (std::size_t index = 0; index < items.size(); ++index) {
    if (items[index].alone) {
      buckets.push_back({index});
      continue;
    }
    Filling& filling = by_kind[items[index].kind];
    if (!filling.bucket) {
      filling.bucket = buckets.size();
      buckets.emplace_back();
    }
    buckets[*filling.bucket].push_back(index);
    filling.bytes += items[index].bytes;
    if (filling.bytes >= (filling.first ? first_limit : limit)) filling = {.first = false};
  }
  std::ranges::reverse(buckets);
  return buckets;
}

}  // namespace convoy::train
