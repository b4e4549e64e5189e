#pragma once

#include <compare>
#include <cstdint>
#include <optional>

namespace convoy::ps {

/// How far a trainer has come on one server, so that its replacement changes nothing twice.
///
/// A lost trainer's replacement runs the script again from a checkpoint. Its requests are
/// *repeats*, and must have no effect, until it has come as far as its predecessor. It counts them
/// from the start of its predecessor's last epoch.
class TrainerProgress {
 public:
  /// Without an epoch, a replacement would have no point from which to count.
  [[nodiscard]] bool has_begun_epoch() const { return epoch_.has_value(); }
  [[nodiscard]] bool is_repeating() const { return is_repeating_; }

  /// From now on the requests come from a replacement.
  void begin_repeats();
  /// Returns false if a replacement has skipped the epoch in which its predecessor was lost.
  [[nodiscard]] bool begin_epoch(std::int64_t loop, std::int64_t epoch);
  /// Counts a request that changes tables, and returns whether it is a repeat.
  bool count_change();
  /// Returns whether the arrival is a repeat, which means that the others have passed this barrier.
  bool arrive_at_barrier();
  /// The server calls it for every trainer when a barrier ends.
  void pass_barrier() { reached_ = reached_.after_barrier(); }

 private:
  struct Position {
    [[nodiscard]] Position after_barrier() const { return {barriers + 1, 0}; }
    auto operator<=>(const Position&) const = default;

    std::int64_t barriers = 0;
    std::int64_t changes = 0;  ///< Since the last barrier.
  };

  Position reached_;
  std::optional<std::pair<std::int64_t, std::int64_t>> epoch_;  ///< With its loop.
  Position epoch_start_;
  bool is_repeating_ = false;
  std::optional<Position> repeated_;  ///< Set once the replacement has reached `epoch_`.
};

}  // namespace convoy::ps
