#pragma once

#include "base/fd.h"
#include "train/comm/link.h"
#include "train/comm/process_group.h"

namespace convoy::train {

/// A worker's membership of the team, from its first `job.steps` on.
///
/// Under `convoy run` the launcher names each generation's team. Otherwise there is one team, of
/// the job's ranks, and the loss of one of them is an error.
class GroupMembership {
 public:
  GroupMembership(GroupPtr group, at::Device device, Duration timeout);

  [[nodiscard]] const Assignment& place() const { return place_; }
  [[nodiscard]] bool can_regroup() const { return static_cast<bool>(launcher_); }
  [[nodiscard]] bool is_linked() const { return link_ && !is_broken_; }
  [[nodiscard]] Link& link() const { return *link_; }

  /// Whether the launcher has named a later team.
  bool has_update();

  /// Runs `action`, which uses the link, and returns whether it got through. If not, the link is
  /// broken for good. A wait in it ends soon after news, as its peer may never answer.
  /// With `is_patient`, only news of a loss does that.
  bool attempt(const std::function<void()>& action, bool is_patient = false);

  /// Leaves the present team, and links with the next. `check` may end the wait by throwing.
  void regroup(const std::function<void()>& check);

  /// The script's own reduction. Throws TeamChanged if a worker is lost before it is done.
  void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op);

  /// Lets the peers know at once that this worker is going.
  void close();

  /// While set, the team is in a later loop than this worker, which reduces alone.
  bool is_catching_up = false;
  /// The last of the script's loops whose state this worker holds. One that began with the job
  /// has been through them all.
  std::int64_t last_loop_held = INT64_MAX;
  /// What this link's users must let go of before it ends.
  std::function<void()> before_unlinking;

 private:
  void open_link(const StorePtr& store);
  void link_fixed_team();
  void note_break(std::int64_t generation, const std::string& cause);

  GroupPtr group_;
  at::Device device_;
  Duration timeout_;
  Fd launcher_;
  Assignment place_;
  std::optional<Assignment> update_;
  TimePoint update_since_;
  bool update_has_loss_ = false;
  std::unique_ptr<Link> link_;
  bool is_broken_ = false;
};

/// The first byte of whatever the ranks gather, which shows that they are at the same point.
enum class SyncPoint : char {
  kReport = 'h',
  kState = 's',
  kCommit = 'c',
  kReduce = 'r',
  kEnd = 'e'
};

/// Gathers on the link, and throws if a rank is at another point.
std::vector<std::string> gather_at(Link& link, SyncPoint point, const std::string& text);

}  // namespace convoy::train
