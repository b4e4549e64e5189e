#include <numeric>

#include "base/text.h"
#include "support.h"
#include "train/comm/sum_tree.h"
#include "train/data/data_plan.h"

namespace convoy::train {
namespace {

/// The tree, written out from the top.
std::string tree_of(std::int64_t begin, std::int64_t width, std::int64_t shards) {
  if (width == 1) return concat(begin);
  std::string left = tree_of(begin, width / 2, shards);
  return begin + width / 2 >= shards
             ? left
             : concat('(', left, '+', tree_of(begin + width / 2, width / 2, shards), ')');
}

void push_and_add(std::vector<std::string>& stack, const std::string& term, int additions) {
  for (stack.push_back(term); additions > 0; --additions) {
    const std::string sum = concat('(', stack[stack.size() - 2], '+', stack.back(), ')');
    stack.pop_back();
    stack.back() = sum;
  }
}

TEST(SumTree, EveryNumberOfWorkersAddsInOneOrder) {
  for (std::int64_t shards = 1; shards <= 37; ++shards) {
    const auto width = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(shards)));
    for (int workers = 1; workers <= shards + 2; ++workers) {
      std::vector<std::vector<std::string>> slots(workers);
      for (int rank = 0; rank < workers; ++rank) {
        SpanStack stack(shards);
        const Span own = shards_of(rank, workers, shards);
        EXPECT_LE(own.end - own.begin, (shards + workers - 1) / workers);
        for (auto shard = own.begin; shard < own.end; ++shard)
          push_and_add(slots[rank], concat(shard), stack.push({shard, shard + 1}));
        EXPECT_LE(stack.deepest(), 2 * std::bit_width(static_cast<std::uint64_t>(shards)));
      }
      std::vector<std::string> total;
      for (const SumMove& move : plan_sum(workers, shards))
        push_and_add(total, slots[move.rank].at(move.slot), move.additions);
      ASSERT_THAT(total, ElementsAre(tree_of(0, width, shards))) << workers << " workers";
    }
  }
}

std::vector<std::int64_t> epoch_order(const DataPlan& plan, std::int64_t epoch) {
  std::vector<std::int64_t> order;
  for (auto step = epoch * plan.steps_per_epoch(); plan.epoch_of(step) == epoch; ++step) {
    for (std::int64_t shard = 0; shard < plan.settings().shards; ++shard) {
      for (const std::int64_t index : plan.indices(step, shard)) order.push_back(index);
    }
  }
  return order;
}

TEST(DataPlan, EachSampleComesOnceAnEpochInAnOrderOfThatEpochsOwn) {
  for (const std::int64_t samples : {1, 2, 15, 16, 17, 100, 1025}) {
    const DataPlan plan({.samples = samples, .batch = 14, .shards = 4, .seed = 3});
    std::vector<std::int64_t> all(samples);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_TRUE(std::ranges::is_permutation(epoch_order(plan, 5), all));
    EXPECT_TRUE(samples < 15 || epoch_order(plan, 0) != epoch_order(plan, 1));
    EXPECT_EQ(epoch_order(DataPlan({samples, 14, 4, 3, false}), 1), all);
  }
}

TEST(DataPlan, AShuffleFavoursNoPlace) {
  const DataPlan plan({.samples = 10, .batch = 10, .shards = 1});
  std::vector<int> counts(100);
  for (int epoch = 0; epoch < 4000; ++epoch) {
    const std::vector<std::int64_t> order = epoch_order(plan, epoch);
    for (std::size_t place = 0; place < 10; ++place) ++counts[place * 10 + order[place]];
  }
  EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(320), testing::Lt(480))));
}

// A stored position means these very samples and numbers.
TEST(DataPlan, TheOrderAndTheSeedsNeverChange) {
  const DataPlan plan({.samples = 1000, .batch = 8, .shards = 2, .seed = 7});
  EXPECT_EQ(concat(join(plan.indices(130, 1), " "), ' ', plan.shard_seed(130, 1), ' ',
                   plan.sample_seed(1, 5)),
            "580 976 61 802 3362066079285478873 4861262554399112988");
}

}  // namespace
}  // namespace convoy::train
