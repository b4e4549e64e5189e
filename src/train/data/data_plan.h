#pragma once

#include <cstdint>
#include <vector>

namespace convoy::train {

/// Which samples and which random numbers belong to each shard of each step: pure code, in which
/// the number of workers does not appear. Stored positions rely on it, so it must never change.
class DataPlan {
 public:
  struct Settings {
    std::int64_t samples = 0;
    std::int64_t batch = 0;
    std::int64_t shards = 0;
    std::int64_t seed = 0;
    bool shuffle = true;
  };
  static constexpr std::int64_t kMaxShards = 65536;

  /// Throws if a setting is out of range.
  explicit DataPlan(const Settings& settings);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] std::int64_t steps_per_epoch() const;
  [[nodiscard]] std::int64_t epoch_of(std::int64_t step) const { return step / steps_per_epoch(); }
  [[nodiscard]] std::int64_t samples_in(std::int64_t step) const;

  /// A short batch fills the first shards, and leaves the rest empty.
  [[nodiscard]] std::int64_t samples_in(std::int64_t step, std::int64_t shard) const;
  [[nodiscard]] std::vector<std::int64_t> indices(std::int64_t step, std::int64_t shard) const;

  /// Shard -1 seeds the script's code before the loop over the shards, and shard number `shards`
  /// seeds the code after that loop.
  [[nodiscard]] std::uint64_t shard_seed(std::int64_t step, std::int64_t shard) const;
  [[nodiscard]] std::uint64_t sample_seed(std::int64_t epoch, std::int64_t sample) const;

 private:
  [[nodiscard]] std::int64_t start_of(std::int64_t step, std::int64_t shard) const;
  [[nodiscard]] std::uint64_t key(std::uint64_t purpose, std::int64_t a, std::int64_t b) const;
  [[nodiscard]] std::int64_t shuffled(std::int64_t epoch, std::int64_t position) const;

  Settings settings_;
};

}  // namespace convoy::train
