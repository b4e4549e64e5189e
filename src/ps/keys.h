#pragma once

#include <array>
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

/// A server locks a table's rows by *stripes* of keys, and its threads share a batch by stripes. So
/// the keys of a request come in the order of their stripes.
inline constexpr std::size_t kMaxStripes = 64;

constexpr std::size_t stripe_of(Key key) {
  return (static_cast<std::uint64_t>(key) * 0xd6e8feb86659fd93) >> 58;
}

/// A server with few threads joins neighbouring stripes. Returns how many it has.
std::size_t stripes_for(int threads);

/// Where the stripes lie in a request's keys.
class Stripes {
 public:
  /// Throws if the keys are out of order.
  Stripes(Keys keys, std::size_t count);

  [[nodiscard]] std::size_t first(std::size_t stripe) const { return starts_.at(stripe * joined_); }
  /// A stripe's part of an array that has an element for each key.
  template <typename T>
  [[nodiscard]] std::span<T> part(std::span<T> all, std::size_t stripe) const {
    return all.subspan(first(stripe), first(stripe + 1) - first(stripe));
  }

 private:
  std::array<std::uint32_t, kMaxStripes + 1> starts_{};
  std::size_t joined_;
};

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

/// Writes a row for each unique key of `set`, which has indexed `keys`: the sum of its rows in
/// `values`.
void sum_by_key(const KeySet& set, std::span<const Keys> keys, std::span<const float* const> values,
                std::size_t dim, float* sums);

}  // namespace convoy::ps
