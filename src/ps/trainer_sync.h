#pragma once

#include <list>

#include "ps/table_registry.h"
#include "ps/trainer_progress.h"

namespace convoy::ps {

/// The trainers as one server sees them, and all waiting among them. Any thread may use it, and
/// none is blocked by a wait.
///
/// The server waits for a trainer from the start, even before it connects. It stops when the
/// trainer sends kGoodbye, or has had no connection for the `grace` period. A trainer that keeps a
/// log has a launcher, which either replaces it or stops all, so rounds and barriers go on waiting
/// for it. While a trainer is at the barrier, pushes do not wait for it, since trainers may have
/// unequal numbers of batches.
class TrainerSync {
 public:
  struct Outcome {
    std::exception_ptr failure;  ///< For example a timeout error that names who is late.
    double squares = 0;          ///< Of a round.
    std::string note;            ///< Of a barrier: trainer 0's.
    int replacements = 0;        ///< Of a barrier: how many trainers have been replaced so far.
  };
  /// Called once when a wait has ended, on any thread.
  using Done = std::function<void(const Outcome&)>;

  TrainerSync(Duration grace, TableRegistry& registry) : grace_(grace), registry_(registry) {}

  void connect(int rank, int trainers, const Greeting& greeting);
  void disconnect(int rank, const Greeting& greeting);
  void finish(int rank);

  /// Ends once the mean of a push from each trainer is applied, or fails for all.
  void round(int rank, std::shared_ptr<const Push> push, Duration timeout, Done done);
  /// Applies a push, and ends once the trainer is at most `staleness` ahead of the slowest.
  void advance(int rank, const Push& push, std::int64_t staleness, Duration timeout, Done done);
  void barrier(int rank, const std::string& note, Duration timeout, Done done);

  /// Counts a request that changes tables, and returns whether it is a repeat: see TrainerProgress.
  bool is_repeat(int rank);
  void begin_epoch(int rank, std::int64_t loop, std::int64_t epoch);

  /// Ends the waits that a deadline or a trainer's loss has decided. Call it often.
  void tick();
  /// The job is being stopped, so a trainer without a connection will not come back.
  void end_grace();
  /// Forgets all waits.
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
    /// Those for a replay. They are idle, so their end is noticed even while the trainer waits.
    int watching = 0;
    bool has_finished = false;
    bool keeps_log = false;
    std::optional<TimePoint> gone_since;
    bool is_at_barrier = false;
    bool is_in_round = false;
    std::int64_t clock = 0;
    TrainerProgress progress;
    bool is_behind = false;  ///< It is a replacement that has not met the others yet.
  };
  struct Wait {
    enum class Kind : std::uint8_t { kRound, kStaleness, kBarrier };
    Kind kind;
    int rank;
    Duration timeout;
    Done done;
    std::shared_ptr<const Push> push;
    std::int64_t least_clock = 0;
    TimePoint deadline = Clock::now() + timeout;
    Outcome outcome;
  };
  using Waits = std::list<Wait>;
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool is_lost(const Trainer& trainer) const;
  [[nodiscard]] bool holds_up(const Trainer& trainer, const Wait& wait) const;
  [[nodiscard]] std::optional<std::size_t> late_for(const Wait& wait) const;
  void keep_pace(int rank, Pace pace);
  void replace(int rank, Waits& ended);
  void extend_waits();
  void end(Waits& ended, const std::function<bool(Wait&)>& has_ended);
  void finish_round(Waits& ended);
  void finish_barrier(Waits& ended);
  /// Ends the waits that are over, unlocks, and calls those and the `ended` ones back.
  void review(Lock& lock, Waits ended = {});

  Duration grace_;
  TableRegistry& registry_;
  std::mutex mutex_;
  std::vector<Trainer> trainers_;
  Waits waits_;
  std::optional<Pace> pace_;  ///< Of the pushes since the last barrier.
  std::string note_;
  int replacements_ = 0;
};

}  // namespace convoy::ps
