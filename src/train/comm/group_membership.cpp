#include "train/comm/group_membership.h"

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
#include "train/comm/backend.h"
#include "train/comm/placement.h"

namespace convoy::train {
namespace {

/// How long a wait goes on after news. A team that only grows finishes its step in that time.
constexpr Duration kGraceAfterUpdate = 100ms;
constexpr std::size_t kUsualText = 504;

struct Superseded : std::exception {};

const char* describe(SyncPoint point) {
  if (point == SyncPoint::kCommit) return "step.commit";
  return point == SyncPoint::kReduce ? "job.all_reduce or job.barrier" : "the start of a step";
}

/// While it lives, the launcher takes this worker to be waiting for others.
class Waiting {
  PhaseScope phase_{telemetry::WorkerPhase::kWaiting};
  InterruptScope ticking_{[] { telemetry::own_progress().tick(); }};
};

}  // namespace

GroupMembership::GroupMembership(GroupPtr group, at::Device device, Duration timeout)
    : group_(std::move(group)), device_(device), timeout_(timeout) {
  const Placement placement = read_placement(current_environment());
  place_.rank = placement.joins_as ? placement.joins_as->first : group_->getRank();
  place_.size = placement.joins_as ? placement.joins_as->second : group_->getSize();
  if (placement.joins_as) last_loop_held = -1;
  telemetry::own_progress();
  if (placement.can_regroup) launcher_ = protocol::report(protocol::EnteredSteps{});
  if (placement.joins_as && !launcher_)
    fail(ErrorKind::kSystem, "this worker is to join a team, but cannot reach its launcher");
}

bool GroupMembership::has_update() {
  while (launcher_ && is_readable(launcher_.get())) {
    const std::optional<protocol::Received> received = protocol::receive(launcher_);
    if (!received) fail(ErrorKind::kSystem, "the launcher has gone");
    if (!update_) update_since_ = Clock::now();
    update_ = std::get<Assignment>(received->message);
    update_has_loss_ |= update_->has_lost_workers;
  }
  return update_.has_value();
}

bool GroupMembership::attempt(const std::function<void()>& action, bool is_patient) {
  if (!is_linked()) return false;
  const Waiting waiting;
  const telemetry::TimeScope spending(telemetry::TimeUse::kCommunication);
  const TimePoint start = Clock::now();
  const InterruptScope scope([&] {
    // A load waits for no peer, and the next team needs its result too.
    if (telemetry::own_progress().phase == telemetry::WorkerPhase::kStoring) return;
    if (has_update() && (update_has_loss_ || !is_patient) &&
        Clock::now() - std::max(start, update_since_) > kGraceAfterUpdate)
      throw Superseded();
  });
  try {
    action();
    return true;
  } catch (const Superseded&) {
    is_broken_ = true;
  } catch (const Error& error) {
    if (!can_regroup() ||
        (error.kind() != ErrorKind::kPeerLost && error.kind() != ErrorKind::kTimeout))
      throw;
    note_break(place_.generation, error.what());
  }
  return false;
}

void GroupMembership::note_break(std::int64_t generation, const std::string& cause) {
  is_broken_ = true;
  if (!has_update()) protocol::report(protocol::TeamBroken{generation, cause});
}

void GroupMembership::close() {
  if (before_unlinking) before_unlinking();
  link_.reset();
  is_broken_ = false;
}

void GroupMembership::open_link(const StorePtr& store) {
  link_ = place_.workers_by_node.size() == 1 && device_.is_cpu()
              ? link_by_memory(place_, timeout_)
              : link_by_network(place_, store, device_, timeout_);
}

void GroupMembership::regroup(const std::function<void()>& check) {
  close();
  if (!can_regroup()) return link_fixed_team();
  const Waiting waiting;
  const InterruptScope scope(check);
  while (!link_) {
    if (!has_update() && !wait_readable(launcher_.get(), Clock::now() + timeout_)) {
      fail(ErrorKind::kTimeout, "no team was named within ", seconds_text(timeout_),
           ". All workers must enter job.steps");
    }
    if (!has_update()) continue;
    place_ = *std::exchange(update_, std::nullopt);
    update_has_loss_ = false;
    const InterruptScope newer([this] {
      if (has_update()) throw Superseded();
    });
    try {
      open_link({});
    } catch (const Superseded&) {
      continue;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInvalidArgument) throw;
      note_break(place_.generation, error.what());
    }
  }
  is_broken_ = false;
}

void GroupMembership::link_fixed_team() {
  const StorePtr store = c10::make_intrusive<c10d::PrefixStore>(
      concat("convoy_steps/", ++place_.generation), group_->getStore());
  const auto* backend = dynamic_cast<Backend*>(group_->getBackend(at::kCPU).get());
  place_.workers_by_node.assign(place_.size, 1);
  if (backend != nullptr && backend->on_one_machine()) place_.workers_by_node = {place_.size};
  if (place_.rank == 0) store->set("name", random_hex(24));
  place_.name = store->get_to_str("name");
  open_link(store);
}

void GroupMembership::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const at::NoGradGuard no_grad;
  const auto reduce = [&] {
    gather_at(*link_, SyncPoint::kReduce, "");
    link_->all_reduce(tensor, op);
  };
  // Unlike a step, this is not done again, so a worker that only joins must not end it.
  if (is_catching_up || attempt(reduce, true)) return;
  throw TeamChanged(
      "lost a peer: a worker was lost before job.all_reduce was done. Inside job.steps, catch "
      "TeamChanged and the loop goes on");
}

std::vector<std::string> gather_at(Link& link, SyncPoint point, const std::string& text) {
  std::vector<std::string> texts = link.gather(static_cast<char>(point) + text, kUsualText);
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
