#pragma once

#include "base/clock.h"

namespace convoy::membership {

/// A job that recovers by itself gives up after this many failures in a row with no progress.
inline constexpr int kMaxFailuresWithoutProgress = 3;

/// A worker that asks for a relaunch starts again at most this often.
inline constexpr Duration kShortestRelaunch = 1s;

struct Policy {
  int max_restarts = 0;  ///< For the whole job.
  /// No flag has set `max_restarts`, so a job with checkpoints restarts as long as it makes
  /// progress.
  bool restarts_are_default = false;
  bool survives_node_loss = false;  ///< Otherwise a node that dies or leaves ends the job.
  /// If not 0, a node whose own worker fails exits with this code, for its scheduler to replace it.
  int resign_with = 0;
  int expected_nodes = 0;  ///< A first roster of this size starts at once.
  bool sort_by_address = false;

  Duration lease = 10s;
  Duration settle_time = 30s;    ///< How long the node count must hold still in a range.
  Duration join_timeout = 600s;  ///< How long to wait for nodes, or for the store.
  Duration recheck_time = 2s;    ///< Between health checks of an unhealthy node.

  [[nodiscard]] bool outlives_a_node(bool is_live) const {
    return survives_node_loss || (is_live && restarts_are_default);
  }
};

/// The earliest time at which a state machine wants to be polled again.
class Alarm {
 public:
  explicit Alarm(TimePoint now) : now_(now) {}

  /// Whether `time` has come. If not, `next()` is lowered to at most `time`.
  bool reached(TimePoint time) {
    if (time > now_ && time < next_) next_ = time;
    return time <= now_;
  }
  [[nodiscard]] TimePoint now() const { return now_; }
  [[nodiscard]] TimePoint next() const { return next_; }

 private:
  TimePoint now_;
  TimePoint next_ = TimePoint::max();
};

}  // namespace convoy::membership
