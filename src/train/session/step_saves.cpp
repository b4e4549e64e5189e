#include "train/session/step_saves.h"

#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "telemetry/phase_scope.h"
#include "train/state/launcher_reports.h"
#include "train/state/stop_signals.h"

namespace convoy::train {

/// The workers of the present generation.
class TeamPeers : public checkpoint::Peers {
 public:
  explicit TeamPeers(GroupMembership& membership) : membership_(membership) {}

  [[nodiscard]] int rank() const override { return is_alone ? 0 : membership_.assignment().rank; }
  [[nodiscard]] int size() const override { return is_alone ? 1 : membership_.assignment().size; }

  std::vector<std::string> gather(const std::string& text) override {
    return is_alone ? std::vector{text} : membership_.gather(SyncPoint::kSave, text, true);
  }

  bool is_alone = false;

 private:
  GroupMembership& membership_;
};

namespace {

/// Replacements start at about the same time on all nodes, so this covers only their differences.
constexpr Duration kPatienceWithAbsentNodes = 2min;

void warn_unless_fatal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInvalidArgument || error.kind() == ErrorKind::kPeerLost) throw;
    ++telemetry::own_progress().failed_saves;
    notify(concat("warning: ", error.what(), ". Training goes on, and the next save tries again"));
  }
}

}  // namespace

void StepSaves::Status::merge(const Status& other) {
  claim = std::max(claim, other.claim);
  saved_step = std::max(saved_step, other.saved_step);
  is_owed |= other.is_owed;
}

StepSaves::StepSaves(TrainingSession& session, GroupMembership& membership, StepState& state,
                     StateTransfer& transfer)
    : session_(session),
      membership_(membership),
      state_(state),
      peers_(std::make_shared<TeamPeers>(membership)) {
  const SavePolicy& policy = session.policy();
  if (policy.directory.empty()) return;
  session.checkpoints = std::make_shared<Checkpoints>(policy.directory, policy.options, peers_);
  if (state.is_sharded()) return;
  session.checkpoints->share_parts = [&membership, &transfer](std::vector<checkpoint::Image> own) {
    return transfer.run(std::move(own), std::vector(membership.assignment().size, true));
  };
}

StateAdapter StepSaves::adapter() const {
  return {.capture = [this](Captured* captured) { state_.capture(captured); }};
}

TrainingSession::Resumed StepSaves::resume(bool is_saver) {
  if (!session_.checkpoints) return {};
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  const checkpoint::SnapshotSurvey survey = session_.checkpoints->survey();
  if (membership_.assignment().has_absent_nodes && session_.policy().snapshot_budget > 0 &&
      !survey.is_conclusive())
    wait_for_absent_nodes(is_saver);
  is_saver_ = is_saver;
  status_.claim = std::max(status_.claim, survey.highest_claim());
  peers_->together([&] {
    join_team(survey.newest_whole().has_value());
    return "";
  });
  auto resumed = session_.resume([this](const Stored& stored) { return state_.stage(stored); });
  if (resumed.is_stored) status_.saved_step = state_.step;
  return resumed;
}

/// After the loss of all workers, the first replacements must not go back to a checkpoint, or to
/// the start, while the other nodes hold the rest of a newer snapshot.
void StepSaves::wait_for_absent_nodes(bool is_saver) {
  const auto is_signalled = [] { return StopSignals::received() != 0; };
  if (membership_.wait_for_update(std::min(kPatienceWithAbsentNodes, membership_.timeout() / 2),
                                  is_signalled))
    throw TeamLost();
  if (is_saver) {
    notify(
        "warning: some nodes still have no worker, so the job resumes without their snapshots, and "
        "may go further back");
  }
}

StepSaves::Status StepSaves::status() const {
  Status status = status_;
  if (session_.checkpoints) status.merge({.claim = session_.checkpoints->claim_number()});
  status.is_owed |= saving_.has_value();
  return status;
}

void StepSaves::follow_team(bool is_saver, const Status& status) {
  if (!session_.checkpoints) return;
  const bool was_saver = std::exchange(is_saver_, is_saver);
  if (generation_ == membership_.assignment().generation && was_saver == is_saver) return;
  status_ = status;
  join_team(true);
}

void StepSaves::join_team(bool claims_in_background) {
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  generation_ = membership_.assignment().generation;
  saving_.reset();
  is_prepared_ = false;
  const bool spans_machines = !peers_->is_alone && !membership_.communicator().on_one_machine();
  const bool has_other_nodes =
      membership_.can_regroup() ? spans_machines : is_one_of_several_nodes();
  session_.checkpoints->follow_team(
      {.holds_claim = is_saver_,
       .claims_in_background = claims_in_background,
       .least_claim = status_.claim + 1,
       .generation = membership_.can_regroup() ? generation_ : first_generation(),
       .neighbours = peers_->is_alone ? 1 : membership_.communicator().neighbours(),
       .spans_machines = spans_machines || has_other_nodes,
       .has_mirrors = has_other_nodes && session_.policy().snapshot_budget > 0});
  session_.checkpoints->shares_loads = spans_machines;
}

void StepSaves::add_to(recovery::StepVote& vote) {
  if (!session_.checkpoints) return;
  vote.is_save_due = is_saver_ && !saving_ &&
                     (status_.is_owed || session_.is_save_due(session_.policy().interval));
  vote.is_snapshot_due = is_prepared_ && session_.is_snapshot_due([this] { return adapter(); });
}

void StepSaves::follow(const recovery::StepDecision& decision) {
  if (!session_.checkpoints || !decision.commit) return;
  if (decision.waits_for_save && state_.is_sharded()) return save_and_wait();
  if (decision.waits_for_save) return warn_unless_fatal([this] { save_and_wait(); });
  if (decision.save) return save();
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  if (saving_) warn_unless_fatal([this] { confirm(); });
  if (decision.regroup) return;
  if (!std::exchange(is_prepared_, true)) session_.checkpoints->prepare(adapter());
  if (!decision.snapshot) return;
  session_.take_snapshot(state_.step, adapter());
  session_.checkpoints->keep_snapshot();
}

void StepSaves::save() {
  if (!session_.checkpoints || status_.saved_step == state_.step) return;
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  warn_unless_fatal([this] { begin_save(); });
}

void StepSaves::begin_save() {
  session_.restart_clock();
  status_.is_owed = false;
  try {
    session_.save(state_.step, adapter());
  } catch (const TeamLost&) {
    status_.is_owed = true;
    throw;
  } catch (const Error&) {
    // The others have begun to store, and hear of this failure when they ask.
    if (!session_.checkpoints->is_unconfirmed()) throw;
  }
  saving_ = state_.step;
  session_.note_all_saved();
}

void StepSaves::confirm() {
  using enum checkpoint::Saver::Outcome;
  checkpoint::Saver::Outcome outcome = kStoring;
  try {
    outcome = session_.checkpoints->confirm();
  } catch (const Error&) {
    saving_.reset();
    throw;
  }
  if (outcome == kCommitted) status_.saved_step = saving_.value();
  status_.is_owed = outcome == kDropped;
  if (outcome != kStoring) saving_.reset();
}

void StepSaves::wait() {
  while (saving_) {
    confirm();
    check_interrupt();
    if (saving_) std::this_thread::sleep_for(2ms);
  }
}

void StepSaves::save_as_requested() {
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  if (session_.checkpoints) {
    warn_unless_fatal([this] { wait(); });
    warn_unless_fatal([this] {
      session_.requests.carry_out(state_.step, [this] {
        begin_save();
        for (wait(); status_.is_owed; wait()) begin_save();
      });
    });
    if (session_.requests.is_due() && is_saver_) {
      notify(concat("warning: the checkpoint that the script asked for at step ", state_.step,
                    " is not made again. Its names stay with their older checkpoints, so a "
                    "roll-back goes further back"));
    }
  }
  session_.requests.give_up();
  ++state_.revision;
}

void StepSaves::roll_back() {
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  warn_unless_fatal([this] { wait(); });
  const std::int64_t target = state_.roll_back_to.value();
  session_.checkpoints->load(
      {.stage = [this](const Stored* stored) { return state_.stage_roll_back(*stored); }}, target);
  status_.saved_step = std::min(status_.saved_step, state_.step - 1);
  if (is_saver_)
    notify(concat("rolled back to step ", target, ". The data goes on with step ", state_.step));
}

void StepSaves::save_and_wait() {
  if (!session_.checkpoints) return;
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  if (saving_) saving_ == state_.step ? wait() : warn_unless_fatal([this] { wait(); });
  while (status_.saved_step != state_.step) {
    begin_save();
    wait();
  }
}

void StepSaves::save_alone() {
  if (!is_saver_ || state_.is_sharded() || state_.step < 0 || status_.saved_step == state_.step)
    return;
  peers_->is_alone = true;
  join_team(false);
  save_and_wait();
}

void StepSaves::close() {
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  session_.close_checkpoints();
}

}  // namespace convoy::train
