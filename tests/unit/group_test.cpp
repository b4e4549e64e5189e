#include "collective/group.h"

#include <latch>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "base/system.h"
#include "support.h"

namespace convoy::collective {
namespace {

/// Runs `body` as each member of a group, on threads. Returns each member's error, or "".
std::vector<std::string> run_members(int size, const std::function<void(Group&, int)>& body,
                                     Duration timeout = 60s) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::string name = "convoy-test-" + random_hex(12);
  std::vector<std::string> errors(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int member = 0; member < size; ++member) {
    threads.emplace_back([&, member] {
      try {
        Group group({name, member, ranks, 60s});
        group.set_timeout(timeout);
        body(group, member);
      } catch (const Error& error) {
        errors[member] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

std::vector<float> values_of(int member, std::size_t count) {
  std::mt19937 random(member);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 100000) / 7;
  return values;
}

/// Computed once for all members, since that takes longer than the collectives.
const std::vector<float>& sum_of(int size, std::size_t count) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::size_t>, std::vector<float>> sums;
  const std::scoped_lock lock(mutex);
  std::vector<float>& sum = sums[{size, count}];
  if (sum.size() == count) return sum;
  sum = values_of(0, count);
  for (int member = 1; member < size; ++member) {
    const auto more = values_of(member, count);
    for (std::size_t i = 0; i < count; ++i) sum[i] += more[i];
  }
  return sum;
}

std::byte* bytes_of(std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// Around the limits between the algorithms, and between chunks.
constexpr std::array kCounts{0, 1, 17, 2731, 16384, 16385, 32768, 49153, 100003, 200003};

class AnyGroup : public testing::TestWithParam<int> {
 protected:
  static void for_each_count(const std::function<void(Group&, int, std::size_t)>& check) {
    EXPECT_THAT(run_members(GetParam(),
                            [&](Group& group, int member) {
                              for (const std::size_t count : kCounts) check(group, member, count);
                            }),
                testing::Each(""));
  }
};
INSTANTIATE_TEST_SUITE_P(Sizes, AnyGroup, testing::Values(1, 2, 3, 7));

TEST_P(AnyGroup, AllReduceGivesEveryRankTheSumInRankOrderAtAnyAlignment) {
  for_each_count([](Group& group, int member, std::size_t count) {
    auto values = values_of(member, count);
    std::vector<std::byte> odd(count * 4 + 8);
    std::byte* const data = odd.data() + (member % 2 == 0 ? 0 : 4);
    std::copy_n(bytes_of(values), count * 4, data);
    group.all_reduce(data, count, DataType::kFloat32, ReduceOp::kSum);
    std::copy_n(data, count * 4, bytes_of(values));
    EXPECT_TRUE(values == sum_of(GetParam(), count)) << count;
  });
}

TEST_P(AnyGroup, ASharedBufferGivesTheSameBitsWhicheverCopyEachRankUses) {
  for_each_count([](Group& group, int member, std::size_t count) {
    auto values = values_of(member, count);
    const auto buffer = group.allocate(count * 4, 2);
    for (int call = 0; call < 3; ++call) {
      std::copy_n(bytes_of(values), count * 4, buffer->data(member % 2));
      group.all_reduce(*buffer, member % 2, count, DataType::kFloat32, ReduceOp::kSum);
    }
    std::copy_n(buffer->data(member % 2), count * 4, bytes_of(values));
    EXPECT_TRUE(values == sum_of(GetParam(), count)) << count;
  });
}

TEST_P(AnyGroup, ReduceScatterThenAllGatherIsAnAllReduce) {
  for_each_count([](Group& group, int member, std::size_t count) {
    auto whole = values_of(member, count * GetParam());
    std::vector<std::byte*> parts;
    parts.reserve(GetParam());
    for (int m = 0; m < GetParam(); ++m) parts.push_back(bytes_of(whole) + m * count * 4);
    std::vector<float> part(count);
    group.reduce_scatter(parts, bytes_of(part), count, DataType::kFloat32, ReduceOp::kSum);
    group.all_gather(bytes_of(part), parts, count, DataType::kFloat32);
    EXPECT_TRUE(whole == sum_of(GetParam(), count * GetParam())) << count;
  });
}

TEST_P(AnyGroup, APairwiseReduceScatterAddsNeighboursFirst) {
  for_each_count([](Group& group, int member, std::size_t count) {
    auto own = values_of(member, count);
    const std::vector<const std::byte*> parts(GetParam(), bytes_of(own));
    std::vector<float> total(count);
    group.reduce_scatter(parts, bytes_of(total), count, DataType::kFloat32, ReduceOp::kSum,
                         Order::kPairwise);
    if (member != static_cast<int>(count) % GetParam()) return;
    // Zeros stand for the members that a smaller group lacks.
    std::vector x(7, std::vector<float>(count));
    for (int m = 0; m < GetParam(); ++m) x[m] = values_of(m, count);
    std::vector<float> expected(count);
    for (std::size_t i = 0; i < count; ++i)
      expected[i] = ((x[0][i] + x[1][i]) + (x[2][i] + x[3][i])) + ((x[4][i] + x[5][i]) + x[6][i]);
    EXPECT_TRUE(total == expected) << count;
  });
}

TEST_P(AnyGroup, BroadcastGivesEveryRankTheRootsValues) {
  for_each_count([](Group& group, int member, std::size_t count) {
    const int root = static_cast<int>(count) % GetParam();
    auto values = values_of(member, count);
    group.broadcast(bytes_of(values), count, DataType::kFloat32, root);
    EXPECT_TRUE(values == values_of(root, count)) << count;
  });
}

TEST(Lockstep, WhatIsWrittenBeforeAStepIsSeenAfterIt) {
  // On one mapping, so that TSan can follow the members' accesses.
  constexpr int kMembers = 3;
  alignas(128) static std::array<std::byte, 4096> memory{};
  ASSERT_LE(Lockstep::memory_needed(kMembers), memory.size());
  std::array<std::array<int, kMembers>, 2> notes{};
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kMembers);
  for (int member = 0; member < kMembers; ++member) {
    threads.emplace_back([&, member] {
      Lockstep lockstep(memory.data(), member, {0, 1, 2});
      for (int step = 1; step <= 3000; ++step) {
        auto& current = notes[lockstep.next_parity()];
        current[member] = step;
        lockstep.begin({}, 60s);
        wrong += kMembers - static_cast<int>(std::ranges::count(current, step));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(wrong, 0);
}

TEST(Group, RanksThatDisagreeAllSeeBothSides) {
  const std::vector<std::pair<std::function<void(Group&, std::byte*)>, std::string>> cases{
      {[](Group& g, std::byte* data) { g.all_reduce(data, 5, DataType::kFloat32, ReduceOp::kSum); },
       "all_reduce(sum) of 5 float32"},
      {[](Group& g, std::byte* data) { g.all_reduce(data, 4, DataType::kInt32, ReduceOp::kSum); },
       "all_reduce(sum) of 4 int32"},
      {[](Group& g, std::byte* data) { g.all_reduce(data, 4, DataType::kFloat32, ReduceOp::kMax); },
       "all_reduce(max) of 4 float32"},
      {[](Group& g, std::byte*) { g.barrier(); }, "barrier"}};
  for (const auto& odd : cases) {
    const auto errors = run_members(3, [&](Group& group, int member) {
      std::vector<float> data(5);
      if (member == 2) return odd.first(group, bytes_of(data));
      group.all_reduce(bytes_of(data), 4, DataType::kFloat32, ReduceOp::kSum);
    });
    EXPECT_THAT(
        errors,
        testing::Each(HasSubstr("rank 0 called all_reduce(sum) of 4 float32, but rank 2 called " +
                                odd.second)));
  }
}

TEST(Group, AStalledRankIsNamedAtTheDeadlineAndThenHearsOfIt) {
  std::latch others_failed(2);
  const auto errors = run_members(
      3,
      [&](Group& group, int member) {
        if (member == 1) {
          others_failed.wait();
        } else {
          EXPECT_THAT(error_of([&] { group.barrier(); }), HasSubstr("rank 1"));
          others_failed.count_down();
        }
        group.barrier();
      },
      200ms);
  EXPECT_THAT(errors, testing::Each(HasSubstr("did not reach barrier within 0.2 s")));
}

TEST(Group, ARankThatLeavesIsNamed) {
  const auto errors = run_members(2, [](Group& group, int member) {
    if (member == 0) group.barrier();
  });
  EXPECT_THAT(errors, ElementsAre(HasSubstr("rank 1 left the group"), ""));
}

TEST(Group, ARankThatNeverJoinsIsNamed) {
  EXPECT_THAT(error_of([] { Group({"convoy-test-" + random_hex(12), 0, {4, 9}, 20ms}); }),
              HasSubstr("rank 9 did not join"));
}

}  // namespace
}  // namespace convoy::collective
