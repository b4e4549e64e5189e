#include "collective/reduce.h"

#include <hwy/targets.h>

#include <array>
#include <cmath>
#include <random>

#include "support.h"

namespace convoy::collective {
namespace {

/// Runs `check` once for each instruction set that this processor has.
void on_every_target(const std::function<void()>& check) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    SCOPED_TRACE(hwy::TargetName(target));
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <typename T>
std::vector<T> reduced(DataType type, ReduceOp op, const std::vector<std::vector<T>>& inputs) {
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const auto& input : inputs)
    sources.push_back(reinterpret_cast<const std::byte*>(input.data()));
  std::vector<T> output(inputs[0].size());
  reduce(type, op, sources, std::array{reinterpret_cast<std::byte*>(output.data())}, output.size());
  return output;
}

template <typename T>
T combine(ReduceOp op, T a, T b) {
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  if (op == ReduceOp::kMin) return std::min(a, b);
  if (op == ReduceOp::kMax) return std::max(a, b);
  const auto x = static_cast<Wide>(a);  // NOLINT(bugprone-signed-char-misuse)
  const auto y = static_cast<Wide>(b);  // NOLINT(bugprone-signed-char-misuse)
  return static_cast<T>(op == ReduceOp::kProduct ? x * y : x + y);
}

template <typename T>
void expect_like_a_plain_loop(DataType type) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto op :
       {ReduceOp::kSum, ReduceOp::kMean, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
    if (op == ReduceOp::kMean && !is_floating(type)) continue;
    for (const std::size_t count : {1, 7, 64, 131}) {
      for (const std::size_t ranks : {1, 2, 3, 4}) {
        std::vector<std::vector<T>> inputs(ranks, std::vector<T>(count));
        for (auto& input : inputs) {
          for (T& value : input) {
            value = is_floating(type) ? static_cast<T>(std::normal_distribution()(random))
                                      : static_cast<T>(random());
          }
        }
        std::vector<T> expected = inputs[0];
        for (std::size_t i = 0; i < count; ++i) {
          for (std::size_t r = 1; r < ranks; ++r)
            expected[i] = combine(op, expected[i], inputs[r][i]);
          if (op == ReduceOp::kMean) expected[i] /= static_cast<T>(ranks);
        }
        ASSERT_TRUE(reduced(type, op, inputs) == expected)
            << describe({Operation::kAllReduce, type, op});
      }
    }
  }
}

TEST(Reduce, GivesTheBitsOfAPlainLoopInRankOrder) {
  on_every_target([] {
    expect_like_a_plain_loop<float>(DataType::kFloat32);
    expect_like_a_plain_loop<double>(DataType::kFloat64);
    expect_like_a_plain_loop<std::int8_t>(DataType::kInt8);
    expect_like_a_plain_loop<std::uint8_t>(DataType::kUInt8);
    expect_like_a_plain_loop<std::int16_t>(DataType::kInt16);
    expect_like_a_plain_loop<std::uint16_t>(DataType::kUInt16);
    expect_like_a_plain_loop<std::int32_t>(DataType::kInt32);
    expect_like_a_plain_loop<std::uint32_t>(DataType::kUInt32);
    expect_like_a_plain_loop<std::int64_t>(DataType::kInt64);
    expect_like_a_plain_loop<std::uint64_t>(DataType::kUInt64);
  });
}

TEST(Reduce, EveryHalfValueSurvivesTheWayThroughFloat32) {
  on_every_target([] {
    for (const auto& [type, infinity] :
         {std::pair(DataType::kFloat16, 0x7c00), {DataType::kBFloat16, 0x7f80}}) {
      std::vector<std::uint16_t> all(1 << 16);
      for (std::size_t bits = 0; bits < all.size(); ++bits) all[bits] = bits;
      const auto same = reduced<std::uint16_t>(type, ReduceOp::kSum, {all});
      for (const std::uint16_t bits : all) {
        const bool is_nan = (bits & 0x7fff) > infinity;
        ASSERT_TRUE(is_nan ? (same[bits] & 0x7fff) > infinity : same[bits] == bits) << bits;
      }
    }
  });
}

TEST(Reduce, HalfTypesAccumulateInFloat32AndRoundToEven) {
  using Halves = std::vector<std::vector<std::uint16_t>>;
  on_every_target([] {
    // 2048 + 1 + 1: each 1 alone would be rounded away. Then two ties, and an overflow.
    EXPECT_THAT(reduced(DataType::kFloat16, ReduceOp::kSum,
                        Halves{{0x6800, 0x6800, 0x6801, 0x7bff},
                               {0x3c00, 0x3c00, 0x3c00, 0x7bff},
                               {0x3c00, 0, 0, 0}}),
                ElementsAre(0x6801, 0x6800, 0x6802, 0x7c00));
    // The mean of the largest values is finite, and half of the smallest is a tie.
    EXPECT_THAT(
        reduced(DataType::kFloat16, ReduceOp::kMean, Halves{{0x7bff, 1, 3}, {0x7bff, 0, 0}}),
        ElementsAre(0x7bff, 0, 2));
    // The same around 256 in bfloat16.
    EXPECT_THAT(reduced(DataType::kBFloat16, ReduceOp::kSum,
                        Halves{{0x4380, 0x4380, 0x4381}, {0x3f80, 0x3f80, 0x3f80}, {0x3f80, 0, 0}}),
                ElementsAre(0x4381, 0x4380, 0x4382));
  });
}

TEST(Reduce, MinAndMaxPassANanOnFromEitherSide) {
  on_every_target([] {
    for (const auto op : {ReduceOp::kMin, ReduceOp::kMax}) {
      EXPECT_THAT(reduced<float>(DataType::kFloat32, op, {{NAN, 1}, {1, NAN}}),
                  testing::Each(testing::IsNan()));
    }
  });
}

}  // namespace
}  // namespace convoy::collective
