#include "train/session/replica_state.h"

#include <ATen/Version.h>
#include <torch/version.h>

#include "base/check.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "base/wire.h"
#include "telemetry/phase_scope.h"
#include "train/session/state_transfer.h"

namespace convoy::train {
namespace {

using telemetry::WorkerPhase;

/// What the bits of a result depend on, beside the script.
std::string describe_conditions(at::Device device) {
  std::string text =
      concat("torch ", TORCH_VERSION, " on ", c10::DeviceTypeName(device.type(), true), " with ",
             at::get_cpu_capability());
  for (const std::string& line : split(read_file("/proc/cpuinfo", 4096).value_or(""), '\n')) {
    if (line.starts_with("vendor_id") && device.is_cpu())
      return concat(text, " of ", trim(line.substr(line.find(':') + 1)));
  }
  return text;
}

std::int64_t mark_of(const std::string& conditions) {
  return static_cast<std::int64_t>(checksum_of(conditions) >> 32);
}

}  // namespace

ReplicaState::ReplicaState(TrainingSession& session, GroupMembership& membership,
                           StateAdapter adapter, Position run)
    : session_(session),
      membership_(membership),
      adapter_(std::move(adapter)),
      run_(std::move(run)),
      conditions_(describe_conditions(session.device())) {}

void ReplicaState::capture(Captured* captured) const {
  adapter_.capture(captured);
  if (captured->values.own != "{}")
    fail_invalid("job.steps cannot track a PerRank, since ranks come and go");
  for (const checkpoint::TensorInfo& tensor : captured->tensors) {
    if (is_shard(tensor.sharing)) {
      fail_invalid("job.steps needs a whole model on each worker, but '", tensor.name,
                   "' is sharded. Use job.batches");
    }
  }
  Position position = run_;
  position["step"] = step_;
  position["conditions"] = mark_of(conditions_);
  captured->values.position = encode_position(position);
}

std::vector<ReplicaState::Report> ReplicaState::gather_reports(bool with_checksum) {
  std::uint64_t checksum = 0;
  std::string entries;
  if (with_checksum) {
    const PhaseScope storing(WorkerPhase::kStoring);
    Captured captured(0);
    capture(&captured);
    checksum = captured.checksum();
    for (const auto& [key, sum] : checkpoint::entry_checksums(captured.values.state))
      entries += concat(key, ' ', checksum_text(sum), '\n');
  }
  WireWriter out;
  out.integer(run_["loop"])
      .integer(step_)
      .flag(is_saver_)
      .flag(membership_.last_loop_held >= run_["loop"] - 1)
      .count(checksum)
      .text(encode_position(run_))
      .text(conditions_)
      .text(host_name())
      .text(entries);
  std::vector<Report> reports;
  for (const std::string& text :
       gather_at(membership_.communicator(), SyncPoint::kReport, out.bytes())) {
    WireReader in(text);
    reports.push_back({{in.integer(), in.integer(), in.flag(), in.flag(),
                        static_cast<std::uint64_t>(in.integer())},
                       in.text(),
                       in.text(),
                       in.text(),
                       in.text()});
  }
  return reports;
}

void ReplicaState::synchronize(bool compare) {
  using Action = recovery::RecoveryPlan::Action;
  const int rank = membership_.assignment().rank;
  std::vector<Report> reports;
  recovery::RecoveryPlan plan{Action::kWait};
  while (plan.action != Action::kTransfer) {
    // After a load the state is captured too, so that one that cannot be saved is refused now.
    reports = gather_reports(compare || plan.action == Action::kLoad);
    plan =
        plan_recovery(std::vector<recovery::ReplicaReport>(reports.begin(), reports.end()), rank);
    membership_.is_catching_up = is_passed_ = plan.action == Action::kSkipLoop;
    if (is_passed_) return;
    if (plan.action == Action::kWait) continue;
    check_settings(decode_position(reports[plan.source].run), "another worker has");
    if (plan.action != Action::kLoad) continue;
    set_saver(rank == plan.saver);
    if (rank == plan.source) begin(reports[rank].has_earlier_loops);
    const std::string outcome = is_passed_ ? "passed" : "";
    is_passed_ =
        !gather_at(membership_.communicator(), SyncPoint::kState, outcome)[plan.source].empty();
    if (is_passed_) return;
  }

  check_conditions(reports, plan.source);
  if (rank == plan.source) {
    check_plain_values(reports, rank);
    for (const int other : plan.drifted) {
      notify(concat("warning: rank ", other, " on ", reports[other].host, " has drifted by step ",
                    step_, ". It gets the state of rank ", rank, ", which ",
                    std::ranges::count(plan.receivers, false), " of ", reports.size(),
                    " workers have"));
    }
  }
  if (std::ranges::count(plan.receivers, true) > 0) {
    if (const auto image = transfer_state(membership_, plan.source, plan.receivers,
                                          [this](Captured* captured) { capture(captured); })) {
      const PhaseScope storing(WorkerPhase::kStoring);
      const checkpoint::Reading reading({*image});
      stage(Stored(reading, 0))();
    }
  }
  CONVOY_CHECK(step_ == reports[plan.source].step);
  membership_.last_loop_held = run_["loop"];
  set_saver(rank == plan.saver);
}

void ReplicaState::set_saver(bool is_saver) {
  const bool was_saver = std::exchange(is_saver_, is_saver && !session_.policy().directory.empty());
  if (was_saver && !is_saver_) close();
  // The previous saver's last save may be lost.
  if (is_saver_ && !was_saver && has_state()) saved_step_ = -1;
}

void ReplicaState::check_settings(const Position& other, const char* whose) const {
  for (const auto& [name, value] : run_) {
    const auto found = other.find(name);
    if (found == other.end())
      fail(ErrorKind::kMismatch,
           "the checkpoint was saved by job.epochs, and this loop is job.steps");
    if (found->second == value) continue;
    fail(ErrorKind::kMismatch, "job.steps has ", name, ' ', value, ", but ", whose, ' ', name, ' ',
         found->second,
         ". Samples would be missed or repeated, or the bits would differ. Go back to that, or "
         "start in another checkpoint directory");
  }
}

void ReplicaState::check_conditions(const std::vector<Report>& reports, int source) {
  if (conditions_ == reports[source].conditions || std::exchange(has_told_of_conditions_, true))
    return;
  notify(concat("warning: rank ", membership_.assignment().rank, " on ", host_name(), " has ",
                conditions_, ", but rank ", source, " has ", reports[source].conditions,
                ". The result's bits may now depend on which workers run"));
}

/// Only warns of a difference, since a script may track timings, or values that only rank 0
/// computes.
void ReplicaState::check_plain_values(const std::vector<Report>& reports, int source) {
  const std::vector<std::string> own = split(reports[source].entries, '\n');
  for (std::size_t rank = 0; rank < reports.size() && !has_told_of_values_; ++rank) {
    if (reports[rank].step != step_ || reports[rank].checksum != reports[source].checksum) continue;
    const auto line = std::ranges::mismatch(own, split(reports[rank].entries, '\n')).in1;
    if (line == own.end()) continue;
    has_told_of_values_ = true;
    notify(concat("warning: at step ", step_, " the tracked ", line->substr(0, line->rfind(' ')),
                  " differs between ranks ", source, " and ", rank,
                  ". A checkpoint and a worker that joins get one worker's values. Change tracked "
                  "values alike on all workers, and outside the loop over the shards"));
  }
}

Checkpoints& ReplicaState::claim_directory() {
  if (!session_.checkpoints)
    session_.checkpoints = std::make_shared<Checkpoints>(session_.policy().directory,
                                                         session_.policy().options, GroupPtr());
  session_.checkpoints->claim(membership_.can_regroup() ? membership_.assignment().generation : 0);
  return *session_.checkpoints;
}

void ReplicaState::begin(bool can_begin) {
  const PhaseScope storing(WorkerPhase::kStoring);
  bool is_stored = false;
  if (!session_.policy().directory.empty()) {
    claim_directory();
    const auto resumed = session_.resume([this](const Stored& stored) { return stage(stored); });
    is_passed_ = resumed.from == TrainingSession::Resumed::From::kLaterLoop;
    is_stored = has_state() && !resumed.is_from_memory;
    if (has_state()) notify(concat("resuming at step ", step_, " from ", resumed.source));
  }
  if (is_passed_) return;
  if (!has_state() && !can_begin) {
    fail(ErrorKind::kSystem,
         "every worker that had the state of the script's earlier loops is lost. Start the job "
         "again with the same command");
  }
  const bool is_handed_on = !has_state() && run_["loop"] > 0;
  step_ = std::max<std::int64_t>(step_, 0);
  saved_step_ = is_stored ? step_ : -1;
  if (is_handed_on) save(false);  // A replacement could not recompute the earlier loops' state.
}

std::function<void()> ReplicaState::stage(const Stored& stored) {
  Position position = decode_position(stored.manifest().position);
  check_settings(position, "the checkpoint has");
  if (position["conditions"] != mark_of(conditions_) &&
      !std::exchange(has_told_of_conditions_, true)) {
    notify(concat("warning: the state was trained under other conditions than ", conditions_,
                  ", so the result's bits may differ"));
  }
  return [this, step = position["step"], apply = adapter_.stage(&stored)] {
    apply();
    step_ = step;
  };
}

void ReplicaState::save(bool wait) {
  session_.restart_clock();
  if (!is_saver_ || !has_state()) return;
  const PhaseScope storing(WorkerPhase::kStoring);
  const StateAdapter adapter{.capture = [this](Captured* captured) { capture(captured); }};
  const auto warn = [](const Error& error) {
    if (error.kind() == ErrorKind::kInvalidArgument) throw error;
    notify(concat("warning: ", error.what(), ". Training goes on, and the next save tries again"));
  };
  try {
    if (session_.checkpoints && session_.checkpoints->has_failed()) {
      saved_step_ = -1;
      session_.checkpoints->wait();
    }
  } catch (const Error& error) {
    warn(error);
  }
  try {
    if (saved_step_ != step_) {
      claim_directory();
      session_.save(step_, adapter);
    }
    saved_step_ = step_;
    if (wait && session_.checkpoints) session_.checkpoints->wait();
  } catch (const Error& error) {
    if (wait) throw;
    warn(error);
  }
}

void ReplicaState::take_snapshot_if_due() {
  if (!is_saver_ || session_.policy().snapshot_budget == 0) return;
  const auto adapter = [this] {
    return StateAdapter{.capture = [this](Captured* captured) { capture(captured); }};
  };
  if (!session_.checkpoints || !session_.is_snapshot_due(adapter)) return;
  const PhaseScope storing(WorkerPhase::kStoring);
  session_.take_snapshot(step_, adapter());
  session_.checkpoints->keep_snapshot();
}

void ReplicaState::prepare() {
  if (!is_saver_) return;
  const PhaseScope storing(WorkerPhase::kStoring);
  claim_directory().prepare({.capture = [this](Captured* captured) { capture(captured); }});
}

void ReplicaState::close() {
  const PhaseScope storing(WorkerPhase::kStoring);
  session_.close_checkpoints();
}

}  // namespace convoy::train
