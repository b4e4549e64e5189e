#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace convoy::ps {

using Key = std::int64_t;
using Keys = std::span<const Key>;

inline constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;

/// SplitMix64's finaliser. New rows and saves depend on it, so it never changes.
constexpr std::uint64_t mix(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

constexpr std::size_t server_of(Key key, std::size_t servers) {
  return ((mix(static_cast<std::uint64_t>(key) + kGolden) >> 32) * servers) >> 32;
}

/// A batch's keys without repeats, in the order in which they first come.
class KeySet {
 public:
  /// Of the lists one after the other.
  void index(std::span<const Keys> lists);
  void index(Keys keys) { index({&keys, 1}); }

  [[nodiscard]] Keys unique() const { return unique_; }
  /// For each key that was given, its place in `unique`.
  [[nodiscard]] std::span<const std::uint32_t> places() const { return places_; }

 private:
  std::vector<Key> unique_;
  std::vector<std::uint32_t> places_;
  std::vector<std::uint32_t> slots_;
};

/// A row for each unique key of `set`, which has indexed `keys`: the sum of its rows in `values`.
std::vector<float> sum_by_key(const KeySet& set, std::span<const Keys> keys,
                              std::span<const float* const> values, std::size_t dim);

}  // namespace convoy::ps
