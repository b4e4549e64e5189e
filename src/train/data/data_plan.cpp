#include "train/data/data_plan.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace convoy::train {
namespace {

enum Purpose : std::uint8_t { kOrder, kShardNumbers, kSampleNumbers };

/// SplitMix64's step.
std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace

DataPlan::DataPlan(const Settings& settings) : settings_(settings) {
  if (settings.samples < 1) fail_invalid("job.steps: the dataset is empty");
  if (settings.batch < 1 || settings.batch > INT32_MAX)
    fail_invalid("job.steps: batch must be at least 1, not ", settings.batch);
  if (const std::int64_t most = std::min(settings.batch, kMaxShards);
      settings.shards < 1 || settings.shards > most) {
    fail_invalid("job.steps: shards must be from 1 to ", most, " with a batch of ", settings.batch,
                 ", not ", settings.shards);
  }
}

std::int64_t DataPlan::steps_per_epoch() const {
  return (settings_.samples - 1) / settings_.batch + 1;
}

std::int64_t DataPlan::samples_in(std::int64_t step) const {
  return std::min(settings_.batch, settings_.samples - step % steps_per_epoch() * settings_.batch);
}

std::int64_t DataPlan::start_of(std::int64_t step, std::int64_t shard) const {
  return std::min(samples_in(step), settings_.batch * shard / settings_.shards);
}

std::int64_t DataPlan::samples_in(std::int64_t step, std::int64_t shard) const {
  return start_of(step, shard + 1) - start_of(step, shard);
}

std::vector<std::int64_t> DataPlan::indices(std::int64_t step, std::int64_t shard) const {
  std::vector<std::int64_t> chosen(samples_in(step, shard));
  std::int64_t position = step % steps_per_epoch() * settings_.batch + start_of(step, shard);
  for (std::int64_t& index : chosen)
    index = settings_.shuffle ? shuffled(epoch_of(step), position++) : position++;
  return chosen;
}

std::uint64_t DataPlan::key(std::uint64_t purpose, std::int64_t a, std::int64_t b) const {
  return mix(mix(mix(mix(settings_.seed) ^ purpose) ^ static_cast<std::uint64_t>(a)) ^
             static_cast<std::uint64_t>(b));
}

std::uint64_t DataPlan::shard_seed(std::int64_t step, std::int64_t shard) const {
  return key(kShardNumbers, step, shard);
}

std::uint64_t DataPlan::sample_seed(std::int64_t epoch, std::int64_t sample) const {
  return key(kSampleNumbers, epoch, sample);
}

/// A Feistel network permutes the numbers below a power of 4. Following it until it lands among
/// the samples permutes those, and needs no table however many there are.
std::int64_t DataPlan::shuffled(std::int64_t epoch, std::int64_t position) const {
  constexpr int kRounds = 8;
  const auto count = static_cast<std::uint64_t>(settings_.samples);
  const int half = std::max(2, (static_cast<int>(std::bit_width(count - 1)) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  const std::uint64_t epoch_key = key(kOrder, epoch, 0);
  auto x = static_cast<std::uint64_t>(position);
  do {
    for (int round = 0; round < kRounds; ++round) {
      const std::uint64_t right = x & mask;
      x = right << half | ((x >> half) + mix(epoch_key + (right << 3 | round))) % (mask + 1);
    }
  } while (x >= count);
  return static_cast<std::int64_t>(x);
}

}  // namespace convoy::train
