#include "train/comm/group_membership.h"

#include <c10/util/ScopeExit.h>
#include <convoy/steps.h>

#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/local_socket.h"
#include "base/system.h"
#include "protocol/channel.h"
#include "telemetry/phase_scope.h"
#include "telemetry/progress.h"
#include "train/comm/placement.h"

namespace convoy::train {
namespace {

/// How long a wait goes on after a new assignment arrives. If the team is only growing, that lets
/// it finish its step.
constexpr Duration kGraceAfterUpdate = 100ms;
constexpr std::size_t kUsualText = 504;

std::atomic<GroupMembership*> current_membership = nullptr;

const char* describe(SyncPoint point) {
  if (point == SyncPoint::kCommit) return "step.commit";
  if (point == SyncPoint::kSave) return "a save or a load";
  return point == SyncPoint::kReduce
             ? "job.all_reduce or job.barrier, or a collective of torch.distributed"
             : "the start of a step";
}

/// While it lives, the launcher takes this worker to be waiting for others.
class Waiting {
  PhaseScope phase_{telemetry::WorkerPhase::kWaiting};
  InterruptScope ticking_{[] { telemetry::own_progress().tick(); }};
};

}  // namespace

GroupMembership::GroupMembership(const Placement& placement, const GroupPtr& group,
                                 at::Device device, Duration timeout, bool is_fixed)
    : device_(device),
      timeout_(std::chrono::ceil<std::chrono::milliseconds>(timeout)),
      first_size_(placement.joins_as ? 0 : group->getSize()),
      is_fixed_(is_fixed) {
  std::tie(assignment_.rank, assignment_.size) =
      placement.joins_as.value_or(std::pair(group->getRank(), group->getSize()));
  if (placement.joins_as) last_loop_held = -1;
  telemetry::own_progress();
  if (placement.can_regroup && !is_fixed) launcher_ = protocol::report(protocol::EnteredSteps{});
  if (placement.joins_as && !launcher_)
    fail(ErrorKind::kSystem, "this worker is to join a team, but cannot reach its launcher");
  if (!launcher_) store_ = group->getStore();
  current_membership = this;
}

GroupMembership::~GroupMembership() { current_membership = nullptr; }

GroupMembership* GroupMembership::current() { return current_membership; }

void GroupMembership::enter_loop() {
  status_ = GroupStatus::kInSteps;
  after_status_change(leads_default_group());
}

void GroupMembership::leave_loop() {
  status_ = is_catching_up || assignment_.size == 1 ? GroupStatus::kAlone
            : has_changed_                          ? GroupStatus::kOutdated
                                                    : GroupStatus::kUsable;
  after_status_change(leads_default_group());
}

bool GroupMembership::has_update() {
  while (launcher_ && is_readable(launcher_.get())) {
    const std::optional<protocol::Received> received = protocol::receive(launcher_);
    if (!received) fail(ErrorKind::kSystem, "the launcher has gone");
    if (!update_) update_since_ = Clock::now();
    update_ = std::get<protocol::Assignment>(received->message);
    update_has_loss_ |= update_->has_lost_workers;
  }
  return update_.has_value();
}

bool GroupMembership::wait_for_update(Duration longest, const std::function<bool()>& is_over) {
  const Waiting waiting;
  const TimePoint deadline = Clock::now() + longest;
  while (!has_update() && !is_over()) {
    if (Clock::now() >= deadline) return false;
    check_interrupt();
    wait_readable(launcher_.get(), Clock::now() + kWaitSlice);
  }
  return true;
}

bool GroupMembership::attempt(const std::function<void()>& action, bool is_patient) {
  if (!is_connected()) return false;
  const Waiting waiting;
  const telemetry::TimeScope spending(telemetry::TimeUse::kCommunication);
  const TimePoint start = Clock::now();
  const InterruptScope scope([&] {
    if (has_update() && (update_has_loss_ || !is_patient) &&
        Clock::now() - std::max(start, update_since_) > kGraceAfterUpdate)
      throw TeamLost();
  });
  // Until it is aborted, an unfinished collective would block the script's next use of the device.
  auto unless_completed = c10::make_scope_exit([this] { communicator_->abort_enqueued(); });
  try {
    action();
    unless_completed.release();
    return true;
  } catch (const TeamLost&) {
    is_broken_ = true;
  } catch (const Error& error) {
    if (!can_regroup() ||
        (error.kind() != ErrorKind::kPeerLost && error.kind() != ErrorKind::kTimeout))
      throw;
    // The launcher reports a lost worker itself, but knows nothing of a hang.
    if (error.kind() == ErrorKind::kTimeout)
      notify(concat("warning: ", error.what(), ". The workers regroup"));
    note_break(error.what());
  }
  return false;
}

std::vector<std::string> GroupMembership::gather(SyncPoint point, const std::string& text,
                                                 bool is_patient) {
  std::vector<std::string> texts;
  if (!attempt([&] { texts = gather_at(*communicator_, point, text); }, is_patient))
    throw TeamLost();
  return texts;
}

void GroupMembership::note_break(const std::string& cause) {
  is_broken_ = true;
  if (!has_update()) protocol::report(protocol::TeamBroken{assignment_.generation, cause});
}

void GroupMembership::close() {
  if (before_closing) before_closing();
  communicator_.reset();
  is_broken_ = false;
}

void GroupMembership::regroup(const std::function<void()>& check) {
  close();
  if (!can_regroup()) return connect_fixed_team();
  const Waiting waiting;
  const InterruptScope scope(check);
  while (!communicator_) {
    if (!has_update() && !wait_readable(launcher_.get(), Clock::now() + timeout_)) {
      fail(ErrorKind::kTimeout, "the launcher assigned no team within ", seconds_text(timeout_),
           ". All workers must enter job.steps");
    }
    if (!has_update()) continue;
    has_changed_ |= assignment_.generation > 0 || update_->size != first_size_;
    assignment_ = *std::exchange(update_, std::nullopt);
    update_has_loss_ = false;
    const InterruptScope newer([this] {
      if (has_update()) throw TeamLost();
    });
    try {
      communicator_ = std::make_unique<Communicator>(assignment_, timeout_);
      communicator_->set_accelerator(device_);
    } catch (const TeamLost&) {
      continue;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInvalidArgument) throw;
      note_break(error.what());
    }
  }
  is_broken_ = false;
}

void GroupMembership::connect_fixed_team() {
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      concat("convoy_steps/", ++assignment_.generation), store_);
  communicator_ =
      std::make_unique<Communicator>(store, assignment_.rank, assignment_.size, timeout_);
  communicator_->set_accelerator(device_);
}

void GroupMembership::run_collective(const std::function<void(Communicator&)>& action) {
  const auto run = [&] {
    gather_at(*communicator_, SyncPoint::kReduce, "");
    action(*communicator_);
  };
  // Unlike a step, this collective is not retried, so only a lost worker may interrupt it, not a
  // joiner.
  if (!has_idle_workers && attempt(run, true)) return;
  throw TeamChanged(
      "lost a peer: a worker was lost before job.all_reduce or a collective of torch.distributed "
      "was done. Inside job.steps, catch TeamChanged and the loop goes on");
}

GroupStatus group_status() {
  const GroupMembership* membership = GroupMembership::current();
  return membership != nullptr ? membership->status() : GroupStatus::kUsable;
}

bool try_on_groups(const std::function<void()>& action) {
  GroupMembership* membership = GroupMembership::current();
  if (membership == nullptr ||
      (membership->status() == GroupStatus::kUsable && membership->assignment().generation == 0)) {
    action();
    return true;
  }
  if (membership->status() != GroupStatus::kUsable) return false;
  membership->has_changed_ = !membership->attempt(action, true);
  membership->leave_loop();
  return !membership->has_changed_;
}

void refuse_outdated_groups(const char* who) {
  if (group_status() != GroupStatus::kOutdated) return;
  fail_invalid(who,
               " cannot average gradients: the team of workers changed during job.steps. Train "
               "this part with job.steps too");
}

void refuse_new_groups() {
  const GroupMembership* membership = GroupMembership::current();
  if (membership == nullptr || !membership->has_changed()) return;
  fail_invalid(
      "the team of workers changed during job.steps, so no new process group or Checkpointer can "
      "connect them. Use the default group, and let job.steps save");
}

std::vector<std::string> gather_at(Communicator& ranks, SyncPoint point, const std::string& text) {
  std::vector<std::string> texts = ranks.gather(static_cast<char>(point) + text, kUsualText);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].at(0) == texts[0].at(0)) continue;
    fail(ErrorKind::kMismatch, "rank 0 is in ", describe(static_cast<SyncPoint>(texts[0][0])),
         ", but rank ", rank, " in ", describe(static_cast<SyncPoint>(texts[rank][0])),
         ". All workers must make the same calls");
  }
  for (std::string& each : texts) each.erase(0, 1);
  return texts;
}

}  // namespace convoy::train
