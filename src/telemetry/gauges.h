#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace convoy::telemetry {

/// The mean of `count` numbers. It is not finite if one of them was not.
struct Mean {
  double value = 0;
  double count = 0;

  void add(const Mean& other) {
    count += other.count;
    if (count > 0)
      value = value * ((count - other.count) / count) + other.value * (other.count / count);
  }
};

using Means = std::map<std::string, Mean>;

/// The name under which `job.steps` logs each step's loss.
inline constexpr const char* kStepLoss = "step.loss";

/// The numbers of `job.log`, in the page that a worker shares with its launcher. Each name has the
/// mean of its values since the launcher last took it, so no rate of calls can fill a queue.
class Gauges {
 public:
  static constexpr std::size_t kMostNames = 128;
  static constexpr std::size_t kLongestName = 95;

  /// Any thread may call it. Throws if the name is invalid, or if there are too many names.
  void log(std::string_view name, double value);

  /// Adds what was logged since the last call to `means`.
  void take(Means& means);

 private:
  struct Gauge {
    std::array<char, kLongestName + 1> name;
    std::atomic<std::uint64_t> tally;

    [[nodiscard]] std::string_view label() const;
  };

  Gauge* find(std::string_view name);
  Gauge& add(std::string_view name);

  std::atomic<std::size_t> size_;
  std::array<Gauge, kMostNames + 1> gauges_;  ///< With one for kStepLoss.
};

}  // namespace convoy::telemetry
