#pragma once

#include <convoy/error.h>
#include <sys/types.h>

#include <atomic>
#include <exception>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "collective/call.h"

namespace convoy::collective {

/// Moves the members of a group through numbered steps together, and notices when one is dead,
/// late or doing something else.
///
/// No member passes step s until all have reached it, so none is ever more than one step ahead.
/// What a member writes before step s may be read between steps s and s + 1, and two alternating
/// copies of anything are enough.
class Lockstep {
 public:
  static std::size_t memory_needed(std::size_t members);

  /// `memory` is zeroed, shared by all members, and outlives this object.
  Lockstep(std::byte* memory, int member, std::vector<int> ranks);
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;
  ~Lockstep();

  /// Throws the error that ended the group, if one has. Call it before writing for a first step.
  void check_usable() const;

  /// The first step of a collective, at which the members compare their calls.
  void begin(const Call& call, Duration timeout);

  /// Between `begin` and the next step, what a member called.
  [[nodiscard]] const Call& call_of(std::size_t member) const;

  /// A further step of the collective.
  void advance();

  /// The next of `parts` pieces of work that no member has taken yet. Between two steps, every
  /// member must ask with the same `parts` until it gets none.
  std::optional<std::size_t> take_part(std::size_t parts);

  /// Which of two alternating copies belongs to the coming step.
  [[nodiscard]] std::size_t next_parity() const { return (step_ + 1) % 2; }

  /// Makes the waits of all members fail with `error`, now and from now on. The first error
  /// stays. Any thread may call this.
  void abandon(const Error& error);

 private:
  struct MemberState;
  struct SharedState;

  [[nodiscard]] bool all_arrived() const;
  void wait_for_all();
  void sleep_until_all_arrive();
  void check_peers(TimePoint deadline);
  void wake_sleepers();
  void hold_presence(std::promise<void>& present);

  SharedState* shared_;
  MemberState* states_;
  int member_;
  std::vector<int> ranks_;
  bool crowded_;  ///< More members than CPUs: spinning would only keep a peer from running.
  std::uint64_t step_ = 0;
  std::uint64_t first_ticket_ = 0;  ///< The ticket number of part 0.
  Call call_;
  Duration timeout_{};
  std::exception_ptr failure_;
  pid_t owner_;
  std::promise<void> leave_;
  std::unique_ptr<std::thread> liveness_thread_;
};

}  // namespace convoy::collective
