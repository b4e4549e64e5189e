#pragma once

#include <atomic>

#include "base/fd.h"
#include "train/comm/communicator.h"
#include "train/comm/placement.h"
#include "train/comm/process_group.h"

namespace convoy::train {

/// Whether the groups that were made before `job.steps` still connect the job's workers.
enum class GroupStatus : std::uint8_t {
  kUsable,    ///< No `job.steps` is running, and the job has the workers that it started with.
  kInSteps,   ///< A `job.steps` is running, which sums the gradients itself.
  kAlone,     ///< This worker is the whole team, or will get the team's state in a later loop.
  kOutdated,  ///< The team has changed.
};

/// The first byte of each text that the ranks gather. It shows whether they are at the same point.
enum class SyncPoint : char {
  kReport = 'h',
  kState = 's',
  kSave = 'v',
  kCommit = 'c',
  kReduce = 'r',
  kEnd = 'e'
};

/// The team has broken, or is being replaced. It is no Error, since the loop handles it.
struct TeamLost : std::exception {};

/// A worker's membership of the team, from its first `job.steps` on. It holds the Communicator of
/// the present generation, and replaces it when the launcher sends another assignment.
///
/// Without `convoy run` there is only one team, made of the job's ranks, and losing a rank is an
/// error.
class GroupMembership {
 public:
  /// `group` is the default group, as it was before the loop. A team that `is_fixed` never regroups
  /// and leaves the default group alone, as a sharded model needs.
  GroupMembership(const Placement& placement, const GroupPtr& group, at::Device device,
                  Duration timeout, bool is_fixed);
  GroupMembership(const GroupMembership&) = delete;
  GroupMembership& operator=(const GroupMembership&) = delete;
  ~GroupMembership();

  /// Returns this process's membership, or null before its first `job.steps`.
  static GroupMembership* current();

  [[nodiscard]] const protocol::Assignment& assignment() const { return assignment_; }
  [[nodiscard]] bool can_regroup() const { return static_cast<bool>(launcher_); }
  [[nodiscard]] bool is_fixed() const { return is_fixed_; }
  [[nodiscard]] bool is_connected() const { return communicator_ && !is_broken_; }
  [[nodiscard]] Communicator& communicator() const { return *communicator_; }
  [[nodiscard]] Duration timeout() const { return timeout_; }
  [[nodiscard]] GroupStatus status() const { return status_; }
  /// Whether the set of workers has changed since the job started.
  [[nodiscard]] bool has_changed() const { return has_changed_; }
  /// Whether the default group must use this team's communicator, and not the one it began with.
  [[nodiscard]] bool leads_default_group() const {
    return !is_fixed_ && !is_catching_up && (status_ == GroupStatus::kInSteps || has_changed_);
  }

  void enter_loop();
  void leave_loop();

  /// Whether the launcher has sent an assignment for a later generation.
  bool has_update();

  /// Waits for such an assignment, or until `is_over`. Returns false if the time has run out first.
  bool wait_for_update(Duration longest, const std::function<bool()>& is_over);

  /// Runs `action`, which communicates, and returns whether it completed. After a failure the
  /// communicator stays broken. Waits inside `action` end soon after a new assignment arrives,
  /// since the peer may never answer. With `is_patient`, they end only if that assignment reports a
  /// lost worker.
  bool attempt(const std::function<void()>& action, bool is_patient = false);

  /// `gather_at` inside an `attempt`. Throws TeamLost if that fails.
  std::vector<std::string> gather(SyncPoint point, const std::string& text,
                                  bool is_patient = false);

  /// Leaves the present team, and connects with the next. `check` may end the wait by throwing.
  void regroup(const std::function<void()>& check);

  /// Runs one of the script's own collectives. Throws TeamChanged if a worker is lost first.
  void run_collective(const std::function<void(Communicator&)>& action);

  /// Lets the peers know at once that this worker is going.
  void close();

  /// True while the team is in a later loop than this worker. `job.all_reduce` then sends nothing.
  bool is_catching_up = false;
  /// True while some workers of the team only wait for the next step, and run none of the script.
  bool has_idle_workers = false;
  /// The index of the last of the script's loops whose state this worker holds. The initial value
  /// is for a worker that started with the job, and so has missed no loop.
  std::int64_t last_loop_held = INT64_MAX;
  /// Called before the communicator is closed, to release whatever depends on it.
  std::function<void()> before_closing;
  /// Called when a loop begins or ends, with whether the default group must follow the team.
  std::function<void(bool)> after_status_change = [](bool) {};

 private:
  friend bool try_on_groups(const std::function<void()>& action);

  void connect_fixed_team();
  void note_break(const std::string& cause);

  StorePtr store_;
  at::Device device_;
  std::chrono::milliseconds timeout_;
  Fd launcher_;
  protocol::Assignment assignment_;
  std::optional<protocol::Assignment> update_;
  TimePoint update_since_;
  bool update_has_loss_ = false;
  std::unique_ptr<Communicator> communicator_;
  bool is_broken_ = false;
  std::atomic<GroupStatus> status_ = GroupStatus::kUsable;  ///< Autograd's threads read it.
  int first_size_;  ///< 0 in a worker that has joined the running job.
  bool has_changed_ = false;
  bool is_fixed_;
};

GroupStatus group_status();

/// Runs collectives that set up an object, if the groups are usable, and returns whether they ran
/// to their end. If a worker is lost between two `job.steps` loops, it returns false instead of
/// throwing, since the next loop can replace that worker.
bool try_on_groups(const std::function<void()>& action);

/// Throws if the status is kOutdated. `who` is the class that was about to communicate.
void refuse_outdated_groups(const char* who);

/// Throws if the team has changed, since its workers then have no store in common.
void refuse_new_groups();

/// Gathers every rank's text, and throws if a rank is at another point.
std::vector<std::string> gather_at(Communicator& ranks, SyncPoint point, const std::string& text);

}  // namespace convoy::train
