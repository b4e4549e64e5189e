#include "train/state/checkpoints.h"

#include <unistd.h>

#include "base/error.h"
#include "telemetry/time_accounting.h"
#include "train/state/launcher_reports.h"

namespace convoy::train {

Checkpoints::Checkpoints(const std::string& url, const CheckpointOptions& options, GroupPtr group)
    : directory_(url, current_environment()),
      options_(options),
      group_(std::move(group)),
      owner_(::getpid()) {
  if (options.keep < 1) fail_invalid("keep must be at least 1, not ", options.keep);
  report_checkpointing();
}

Checkpoints::Checkpoints(const std::string& url, const CheckpointOptions& options,
                         std::shared_ptr<checkpoint::Peers> team)
    : Checkpoints(url, options, GroupPtr()) {
  links_ = {.callers = std::move(team)};
  is_independent_ = true;
}

Checkpoints::~Checkpoints() { close(); }

CheckpointPeers& Checkpoints::links() {
  if (!links_) links_ = connect_peers(std::exchange(group_, {}));
  return *links_;
}

void Checkpoints::move_to(const GroupPtr& group) {
  if (std::exchange(moved_to_, group) == group) return;
  close();
  links_.reset();
  loads_as.reset();
  group_ = group;
}

checkpoint::SnapshotSurvey Checkpoints::survey() {
  return {peers(), url(), [] { return launcher_load_options().snapshots(false); }};
}

void Checkpoints::claim(bool mirrors) {
  if (saver_) return;
  const checkpoint::SnapshotSurvey snapshots = survey();
  make_saver({.claims_in_background = snapshots.newest_whole().has_value(),
              .least_claim = snapshots.highest_claim() + 1,
              .generation = first_generation(),
              .neighbours = links().neighbours,
              .has_mirrors = mirrors && is_one_of_several_nodes()});
}

void Checkpoints::make_saver(const checkpoint::SaverTeam& team) {
  checkpoint::SaverOptions options = launcher_saver_options(url());
  options.keep = options_.keep;
  options.memory_limit = options_.memory_limit;
  options.is_independent = is_independent_;
  is_prepared_ = false;
  saver_ = std::make_unique<checkpoint::Saver>(directory_, std::move(options), links().callers,
                                               links().writers, team);
  saver_->note_damaged(damaged_);
}

void Checkpoints::follow_team(const checkpoint::SaverTeam& team) {
  if (!saver_) make_saver(team);
  saver_->follow_team(team);
}

checkpoint::Saver::Outcome Checkpoints::confirm() {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  return saver_->confirm();
}

void Checkpoints::prepare(const StateAdapter& adapter) {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  claim();
  Captured captured(peers().rank());
  adapter.capture(&captured);
  saver_->prepare(captured.tensors, captured.bytes_to_come);
  is_prepared_ = true;
}

checkpoint::Saver::Capture Checkpoints::capture_by(const StateAdapter& adapter) {
  return [this, &adapter] {
    auto captured = std::make_shared<Captured>(peers().rank());
    adapter.capture(captured.get());
    return captured;
  };
}

void Checkpoints::save(std::int64_t step, const StateAdapter& adapter, bool may_overlap) {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  claim();
  saver_->save(step, capture_by(adapter), may_overlap);
}

bool Checkpoints::can_take_snapshot(const std::function<StateAdapter()>& adapter) {
  if (!saver_) return false;
  if (!is_prepared_) prepare(adapter());
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  return saver_->can_take_snapshot();
}

void Checkpoints::take_snapshot(std::int64_t step, const StateAdapter& adapter) {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  saver_->take_snapshot(step, capture_by(adapter));
}

void Checkpoints::wait() {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  if (saver_) saver_->wait();
}

void Checkpoints::pin_kept(const std::string& position) const {
  if (position.find(checkpoint::kKeptPrefix) == std::string::npos) return;
  for (const auto& [name, id] : kept_by(position, directory_.list())) directory_.pin(id);
}

void Checkpoints::pin(const checkpoint::Id& id) const {
  if (directory_.list().is_committed(id)) directory_.pin(id);
}

std::optional<std::int64_t> Checkpoints::find_pinned(
    const std::function<bool(const std::string&)>& is_wanted) {
  return parse_integer(peers().together([&]() -> std::string {
    if (peers().rank() > 0) return "";
    const checkpoint::Listing listing = directory_.list();
    for (const checkpoint::Id& id : listing.committed()) {
      if (listing.is_pinned(id) && is_wanted(directory_.read_manifest(id).position))
        return concat(id.step);
    }
    return "";
  })[0]);
}

std::optional<checkpoint::Manifest> Checkpoints::peek() {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  checkpoint::LoadOptions options = launcher_load_options();
  options.resume_from = resume_from;
  options.notes = [](const std::string&) {};  // The load repeats them.
  std::optional<checkpoint::Manifest> found;
  load_newest(peers(), directory_, options, [&](const checkpoint::Reading& reading) {
    reading.check_files(peers().rank(), peers().size());
    const checkpoint::Manifest& all = reading.manifest();
    return [&found, manifest = checkpoint::Manifest{all.step, all.time, all.world_size, all.state,
                                                    all.position}] { found = manifest; };
  });
  return found;
}

void Checkpoints::close() {
  // A forked child has the object, but not its threads.
  if (::getpid() != owner_) [[maybe_unused]]
    const auto* leaked = saver_.release();
  saver_.reset();
}

checkpoint::Loaded Checkpoints::load(const StateAdapter& adapter,
                                     std::optional<std::int64_t> step) {
  const telemetry::TimeScope spending(telemetry::TimeUse::kCheckpoint);
  wait();
  const TimePoint start = Clock::now();
  checkpoint::LoadOptions options = launcher_load_options();
  options.step = step;
  options.resume_from = resume_from;
  if (peers().size() > 1 && (shares_loads || !directory_.storage().is_local()))
    options.share_parts = share_parts;
  std::string origin;
  options.on_origin = [&](const std::string& directory) { origin = directory; };
  const std::pair<int, int> place = loads_as.value_or(std::pair(peers().rank(), peers().size()));
  std::string position;
  checkpoint::Loaded loaded =
      load_newest(peers(), directory_, options, [&](const checkpoint::Reading& reading) {
        position = reading.manifest().position;
        Stored stored(reading, place.first, place.second);
        stored.origin = origin;
        return adapter.stage(&stored);
      });
  damaged_.insert(loaded.damaged.begin(), loaded.damaged.end());
  if (saver_) saver_->note_damaged(damaged_);
  if (loaded.id) telemetry::own_time_accounting().note_restore(loaded.id->step);
  report_restored(loaded, position, url(), Clock::now() - start);
  return loaded;
}

}  // namespace convoy::train
