#include "launch/supervise/snapshot_cache.h"

#include <algorithm>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/local_socket.h"

namespace convoy::launch {

using checkpoint::OrphanOutcome;

void SnapshotCache::on_message(pid_t worker, Report& report) {
  if (report.is<protocol::Snapshot>() && !report.descriptors.empty()) {
    std::vector<Fd>& files = in_use_[worker];
    if (files.size() >= kMaxSnapshotsOfAWorker) files.erase(files.begin());
    files.push_back(std::move(report.descriptors[0]));
  } else if (const auto* stored = report.as<protocol::Stored>()) {
    stored_step_ = std::max(stored_step_, stored->checkpoint);
    std::erase_if(bundles_, [&](const auto& entry) {
      return entry.second.was_tried && entry.first.first == stored->directory;
    });
  } else if (const auto* tables = report.as<protocol::TablesStored>()) {
    // A node that has only servers hears of the job's progress in no other way.
    if (spec_.workers == 0) stored_step_ = std::max(stored_step_, tables->checkpoint);
  } else if (report.is<protocol::Restored>()) {
    // Stored snapshots would only take the memory that the new snapshots need.
    std::erase_if(bundles_, [](const auto& entry) { return entry.second.is_stored; });
  } else if (const auto* want = report.as<protocol::WantSnapshots>()) {
    const auto socket = std::make_shared<Fd>(std::move(report.socket));
    want->wait_until_stored ? when_idle([this, socket] { lend(*socket); }) : lend(*socket);
  }
}

void SnapshotCache::lend(const Fd& socket) const {
  for (const auto& [key, bundle] : bundles_) {
    for (const checkpoint::Snapshot& snapshot : bundle.snapshots) {
      if (!protocol::send(socket, protocol::Snapshot{}, {snapshot.descriptor()})) return;
    }
  }
}

void SnapshotCache::inherit(pid_t worker) {
  if (auto entry = in_use_.extract(worker)) take_over(std::move(entry.mapped()));
  store_next();
}

void SnapshotCache::inherit_all() {
  for (auto& [worker, files] : std::exchange(in_use_, {})) take_over(std::move(files));
  store_next();
}

void SnapshotCache::take_over(std::vector<Fd> files) {
  for (Fd& file : files) {
    try {
      checkpoint::Snapshot snapshot(std::move(file));
      std::optional<checkpoint::Image> image = snapshot.image();
      if (!image) continue;
      Bundle& bundle = bundles_[{image->label.directory, image->label.id}];
      if (snapshot.is_stored()) {
        bundle.is_stored = bundle.was_tried = true;
        stored_step_ = std::max(stored_step_, image->label.id.step);
      }
      bundle.images.push_back(std::move(*image));
      bundle.snapshots.push_back(std::move(snapshot));
    } catch (const Error& error) {
      logs_.say(LogLevel::kWarning,
                concat("warning: a worker's snapshot is of no use: ", error.what()));
    }
  }
}

/// Goes from the newest checkpoint. One that is complete on this node, or is stored, makes the
/// older ones unnecessary.
void SnapshotCache::store_next() {
  std::optional<Key> next;
  std::set<std::string> served;
  std::vector<Key> needless;
  for (auto entry = bundles_.rbegin(); entry != bundles_.rend(); ++entry) {
    const auto& [key, bundle] = *entry;
    const bool is_whole = std::ssize(bundle.images) == bundle.images[0].label.world_size;
    const bool has_all_ranks_here = spec_.terms.nodes.max == 1;
    if (served.contains(key.first) || (!is_whole && has_all_ranks_here)) {
      needless.push_back(key);
    } else if (!bundle.was_tried && !next) {
      next = key;
    }
    if (is_whole || bundle.is_stored) served.insert(key.first);
  }
  for (const Key& key : needless) bundles_.erase(key);
  if (storing_.valid()) return;
  if (!next || given_up_) {
    for (const auto& action : std::exchange(on_idle_, {})) action();
    return;
  }

  logs_.say(LogLevel::kInfo,
            concat("storing the snapshot of step ", next->second.step, " in ", next->first));
  storing_ = std::async(std::launch::async, [this, key = *next, images = bundles_[*next].images] {
    const InterruptScope scope([this] {
      if (given_up_) fail(ErrorKind::kSystem, "the launcher was told to hurry");
    });
    std::vector<std::string> notes;
    const auto note = [&](const std::string& text) { notes.push_back(text); };
    std::optional<OrphanOutcome> outcome;
    try {
      outcome = store_orphaned(checkpoint::Directory(key.first, spec_.environment), images, note);
    } catch (const std::exception& error) {
      note(concat("warning: the snapshot of step ", key.second.step,
                  " was not stored: ", error.what()));
    }
    loop_.post([this, key, outcome, notes] { conclude(key, outcome, notes); });
  });
}

void SnapshotCache::conclude(const Key& key, std::optional<OrphanOutcome> outcome,
                             const std::vector<std::string>& notes) {
  const bool is_stored = outcome && outcome != OrphanOutcome::kIncomplete;
  storing_.get();
  for (const std::string& note : notes) logs_.say(LogLevel::kWarning, note);
  if (is_stored) stored_step_ = std::max(stored_step_, key.second.step);
  if (const auto entry = bundles_.find(key); entry != bundles_.end()) {
    entry->second.was_tried = true;
    entry->second.has_failed = !outcome;
    entry->second.is_stored = is_stored;
  }
  store_next();
}

bool SnapshotCache::has_failed() const {
  return std::ranges::any_of(bundles_, [](const auto& entry) { return entry.second.has_failed; });
}

void SnapshotCache::when_idle(std::function<void()> action) {
  on_idle_.push_back(std::move(action));
  store_next();
}

}  // namespace convoy::launch
