#pragma once

#include <condition_variable>

#include "ps/table_registry.h"

namespace convoy::ps {

/// The trainers as one server sees them, and all waiting among them. Any thread may use it.
///
/// The server waits for a trainer from the start, even before it connects. It stops when the
/// trainer sends kGoodbye, or has had no connection for the `grace` period. While a trainer is at
/// the barrier, pushes do not wait for it, since trainers may have unequal numbers of batches.
class TrainerSync {
 public:
  explicit TrainerSync(Duration grace) : grace_(grace) {}

  void connect(int rank, int trainers);
  void disconnect(int rank);
  void finish(int rank);

  // These throw a timeout error that names who is late.

  /// Returns once the mean of a push from each trainer is applied. Throws on all if that fails.
  void round(int rank, const std::vector<Update>& push, TableRegistry& registry, Duration timeout);
  /// Applies a push, and returns once the trainer is at most `staleness` ahead of the slowest.
  void advance(int rank, const std::function<void()>& apply, std::int64_t staleness,
               Duration timeout);
  void barrier(int rank, Duration timeout);

  /// The job is being stopped, so a trainer without a connection will not come back.
  void end_grace();
  /// Ends all waits, with an error.
  void stop();

  struct TrainerCounts {
    int trainers = 0;  ///< 0 until one has connected.
    int connected = 0;
    int finished = 0;
    int lost = 0;
  };
  TrainerCounts counts();

 private:
  struct Trainer {
    int connections = 0;
    bool has_finished = false;
    std::optional<TimePoint> gone_since;
    bool is_at_barrier = false;
    std::int64_t clock = 0;
    const std::vector<Update>* push = nullptr;
    std::exception_ptr failure;  ///< Of its last round.
  };
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool is_lost(const Trainer& trainer) const;
  void keep_pace(int rank, Pace pace);
  /// Until `is_done`, or no trainer that counts `is_late`.
  void wait(Lock& lock, const char* where, Duration timeout, const std::function<bool()>& is_done,
            const std::function<bool(const Trainer&)>& is_late);

  Duration grace_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Trainer> trainers_;
  std::optional<Pace> pace_;  ///< Of the pushes since the last barrier.
  bool is_stopped_ = false;
};

}  // namespace convoy::ps
