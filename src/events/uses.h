#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

namespace convoy::events {

/// What a worker's time goes to. Every moment has exactly one use.
enum class Use : std::uint8_t {
  kTraining,
  kStartUp,
  kData,
  kCommunication,
  kCheckpoint,
  kRecovery,
  kRedone,
};

inline constexpr std::size_t kUses = 7;

/// As the events, the report's JSON and the metrics spell them.
inline constexpr std::array<const char*, kUses> kUseNames{
    "training", "startup", "data", "communication", "checkpoint", "recovery", "redone"};

inline const char* name_of(Use use) { return kUseNames.at(static_cast<std::size_t>(use)); }

/// Seconds by use.
struct Split {
  std::array<double, kUses> seconds{};

  double& operator[](Use use) { return seconds[static_cast<std::size_t>(use)]; }
  double operator[](Use use) const { return seconds[static_cast<std::size_t>(use)]; }

  [[nodiscard]] double total() const { return std::reduce(seconds.begin(), seconds.end()); }
  /// The time in which the worker's peers would have to wait for it.
  [[nodiscard]] double busy() const { return (*this)[Use::kTraining] + (*this)[Use::kData]; }

  void add(const Split& other, double factor = 1) {
    for (std::size_t use = 0; use < kUses; ++use) seconds[use] += other.seconds[use] * factor;
  }
  void move(Use from, Use to, double amount) {
    (*this)[from] -= amount;
    (*this)[to] += amount;
  }

  bool operator==(const Split&) const = default;
};

}  // namespace convoy::events
