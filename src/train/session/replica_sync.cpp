#include "train/session/replica_sync.h"

#include "base/check.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "base/wire.h"
#include "telemetry/phase_scope.h"
#include "train/session/evaluation.h"

namespace convoy::train {
namespace {

/// More than these could not fill a joiner's network any better.
constexpr std::size_t kMostSources = 8;

}  // namespace

ReplicaSync::ReplicaSync(TrainingSession& session, GroupMembership& membership, StepState& state,
                         std::function<std::vector<at::Tensor>()> model_tensors)
    : session_(session),
      membership_(membership),
      state_(state),
      model_tensors_(std::move(model_tensors)),
      transfer_(membership),
      saves_(session, membership, state, transfer_) {}

std::vector<ReplicaSync::Report> ReplicaSync::gather_reports(bool with_checksum) {
  std::uint64_t checksum = 0;
  std::string entries;
  if (with_checksum) {
    const PhaseScope storing(telemetry::WorkerPhase::kStoring);
    Captured captured(0);
    state_.capture(&captured);
    checksum = captured.checksum();
    for (const auto& [key, sum] : checkpoint::entry_checksums(captured.values.state))
      entries += concat(key, ' ', checksum_text(sum), '\n');
  }
  const StepSaves::Status status = saves_.status();
  WireWriter out;
  out.integer(session_.loop()).integer(state_.version()).flag(saves_.is_saver());
  out.flag(membership_.last_loop_held >= session_.loop() - 1).count(checksum);
  out.integer(status.claim).integer(status.saved_step).flag(status.is_owed);
  out.text(session_.requests.encode_pending());
  out.text(encode_position(state_.run())).text(state_.conditions()).text(host_name()).text(entries);
  std::vector<Report> reports;
  for (const std::string& text : gather_after_evaluations(membership_, out.bytes())) {
    WireReader in(text);
    reports.push_back({{in.integer(), in.integer(), in.flag(), in.flag(),
                        static_cast<std::uint64_t>(in.integer())},
                       {in.integer(), in.integer(), in.flag()},
                       in.text(),
                       in.text(),
                       in.text(),
                       in.text(),
                       in.text()});
  }
  end_transfer();
  return reports;
}

void ReplicaSync::synchronize(bool compare, const std::function<void()>& before_transfer) {
  using Action = recovery::RecoveryPlan::Action;
  const int rank = membership_.assignment().rank;
  std::vector<Report> reports;
  recovery::RecoveryPlan plan{Action::kWait};
  bool has_begun = false;
  pulling_.clear();
  while (plan.action != Action::kTransfer) {
    // After a load the state is captured too, so that one that cannot be saved is refused now.
    reports = gather_reports(compare || plan.action == Action::kLoad);
    plan =
        plan_recovery(std::vector<recovery::ReplicaReport>(reports.begin(), reports.end()), rank);
    membership_.is_catching_up = is_passed_ = plan.action == Action::kSkipLoop;
    if (is_passed_) return;
    if (plan.action == Action::kWait) continue;
    state_.check_settings(decode_position(reports[plan.source].run), "another worker has");
    if (plan.action != Action::kLoad) continue;
    begin(plan, reports[plan.source].has_earlier_loops);
    if (is_passed_) return;
    has_begun = true;
  }

  warn_of_differences(reports, plan);
  const auto receivers = std::ranges::count(plan.receivers, true);
  const bool overlaps =
      receivers > 0 && !compare && !has_begun && 2 * receivers <= std::ssize(reports);
  if (overlaps) before_transfer();
  if (receivers > 0) transfer(plan, !has_begun && state_.step < 0);
  CONVOY_CHECK(state_.version() == reports[plan.source].step);
  membership_.last_loop_held = session_.loop();
  StepSaves::Status status;
  std::vector<std::string> requests;
  for (const Report& report : reports) {
    status.merge(report.saves);
    if (report.step == state_.version()) requests.push_back(report.requests);
  }
  session_.requests.pool(requests);
  saves_.follow_team(rank == plan.saver, status);
  // A replacement could not recompute the earlier loops' state.
  if (has_begun && state_.step == 0 && session_.loop() > 0) saves_.save();

  if (!transfer_.is_in_background() || receivers == 0) return;
  if (!overlaps) {
    membership_.gather(SyncPoint::kState, "", true);
    end_transfer();
  } else {
    pulling_ = plan.receivers;
  }
}

void ReplicaSync::begin(const recovery::RecoveryPlan& plan, bool can_begin) {
  const bool is_source = membership_.assignment().rank == plan.source;
  const TrainingSession::Resumed resumed = saves_.resume(is_source);
  is_passed_ = resumed.from == TrainingSession::Resumed::From::kLaterLoop;
  if (state_.step >= 0 && is_source)
    notify(concat("resuming at step ", state_.step, " from ", resumed.source));
  if (is_passed_ || state_.step >= 0) return;
  if (!can_begin) {
    fail(ErrorKind::kSystem,
         "every worker that had the state of the script's earlier loops is lost. Start the job "
         "again with the same command");
  }
  if (is_source || state_.is_sharded()) state_.step = 0;
}

/// Each of several sources copies one part, and serves that while it trains on.
void ReplicaSync::transfer(const recovery::RecoveryPlan& plan, bool is_joining) {
  const int rank = membership_.assignment().rank;
  const PhaseScope storing(telemetry::WorkerPhase::kStoring);
  std::vector<int> sources{plan.source};
  for (int other = 0; other < std::ssize(plan.receivers); ++other) {
    if (other != plan.source && !plan.receivers[other] && sources.size() < kMostSources)
      sources.push_back(other);
  }
  Captured captured(0);
  if (std::ranges::count(sources, rank) > 0) state_.capture(&captured);
  const std::vector<std::string> structures = membership_.gather(
      SyncPoint::kState, checksum_text(checksum_of(describe_structure(captured.tensors))));
  std::erase_if(sources, [&](int other) { return structures[other] != structures[plan.source]; });

  if (plan.receivers[rank]) capture_own_tensors(model_tensors_(), &captured);
  const std::vector<UnchangedTensor> unchanged =
      find_unchanged(membership_, captured, plan.source, plan.receivers);

  const int count = static_cast<int>(sources.size());
  std::vector<checkpoint::Image> own;
  if (const auto found = std::ranges::find(sources, rank); found != sources.end())
    own.push_back(image_of(captured, static_cast<int>(found - sources.begin()), count, unchanged));
  std::vector<checkpoint::Image> parts = transfer_.run(std::move(own), plan.receivers);
  if (!plan.receivers[rank]) return;
  if (!unchanged.empty()) {
    std::uint64_t pulled = 0;
    for (const checkpoint::Image& part : parts) pulled += part.size;
    parts.push_back(image_of_unchanged(captured, count, unchanged));
    if (is_joining) {
      notify(concat("rank ", rank, " has pulled ", size_text(pulled), " of the state from ",
                    counted(count, "peer"), ". It had the other ", size_text(parts.back().size),
                    " already"));
    }
  }
  const checkpoint::Reading reading(parts);
  state_.stage(Stored(reading, 0, reading.manifest().world_size))();
}

void ReplicaSync::warn_of_differences(const std::vector<Report>& reports,
                                      const recovery::RecoveryPlan& plan) {
  const int rank = membership_.assignment().rank;
  if (const std::string& usual = reports[plan.source].conditions; usual != state_.conditions()) {
    state_.warn_of_conditions(concat(
        "rank ", rank, " on ", host_name(), " has ", state_.conditions(), ", but rank ",
        plan.source, " has ", usual, ". The result's bits may now depend on which workers run"));
  }
  if (state_.is_sharded() && !plan.drifted.empty()) {
    fail(
        ErrorKind::kMismatch, "at step ", state_.step, ", rank ", plan.drifted[0], " on ",
        reports[plan.drifted[0]].host, " and rank ", plan.source,
        " differ in a tracked tensor that is not sharded. Seed the model's initialisation alike on "
        "all ranks, and change such tensors alike on all");
  }
  if (rank != plan.source) return;
  check_plain_values(reports, rank);
  for (const int other : plan.drifted) {
    notify(concat("warning: rank ", other, " on ", reports[other].host, " has drifted by step ",
                  state_.step, ". It gets the state of rank ", rank, ", which ",
                  std::ranges::count(plan.receivers, false), " of ", reports.size(),
                  " workers have"));
  }
}

/// Only warns of a difference, since a script may track timings, or values that only rank 0
/// computes.
void ReplicaSync::check_plain_values(const std::vector<Report>& reports, int source) {
  const std::vector<std::string> own = split(reports[source].entries, '\n');
  for (std::size_t rank = 0; rank < reports.size() && !has_told_of_values_; ++rank) {
    if (reports[rank].step != state_.version() ||
        reports[rank].checksum != reports[source].checksum)
      continue;
    const auto line = std::ranges::mismatch(own, split(reports[rank].entries, '\n')).in1;
    if (line == own.end()) continue;
    has_told_of_values_ = true;
    notify(concat("warning: at step ", state_.step, " the tracked ",
                  line->substr(0, line->rfind(' ')), " differs between ranks ", source, " and ",
                  rank,
                  ". A checkpoint and a worker that joins get one worker's values. Change tracked "
                  "values alike on all workers, and outside the loop over the shards"));
  }
}

}  // namespace convoy::train
