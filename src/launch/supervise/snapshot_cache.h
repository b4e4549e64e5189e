#pragma once

#include <atomic>
#include <future>

#include "checkpoint/commit.h"
#include "launch/process/worker.h"

namespace convoy::launch {

/// Holds the workers' snapshots, so that they outlive a worker, though not the job. On its own
/// thread it stores the snapshots that their worker did not store. It also lends them to the next
/// workers.
class SnapshotCache {
 public:
  SnapshotCache(net::Loop& loop, Logs& logs, const JobSpec& spec)
      : loop_(loop), logs_(logs), spec_(spec) {}
  SnapshotCache(const SnapshotCache&) = delete;
  SnapshotCache& operator=(const SnapshotCache&) = delete;
  ~SnapshotCache() { give_up(); }

  void on_message(pid_t worker, Report& report);

  /// Takes over the snapshots of workers that have ended.
  void inherit(pid_t worker);
  void inherit_all();

  /// The highest step that is known to be in a checkpoint, or -1.
  [[nodiscard]] std::int64_t stored_step() const { return stored_step_; }

  /// Whether a snapshot could not be stored, and no later checkpoint makes up for it.
  [[nodiscard]] bool has_failed() const;

  /// Calls `action` once nothing is being stored, perhaps at once.
  void when_idle(std::function<void()> action);
  /// Cancels what is being stored, and stores no more.
  void give_up() { given_up_ = true; }

 private:
  static constexpr std::size_t kMaxSnapshotsOfAWorker = 64;

  /// The parts of one checkpoint that this node has.
  struct Bundle {
    std::vector<checkpoint::Snapshot> snapshots;
    std::vector<checkpoint::Image> images;
    bool is_stored = false;
    bool was_tried = false;
    bool has_failed = false;
  };
  using Key = std::pair<std::string, checkpoint::Id>;

  void take_over(std::vector<Fd> files);
  void store_next();
  void conclude(const Key& key, std::optional<checkpoint::OrphanOutcome> outcome,
                const std::vector<std::string>& notes);
  void lend(const Fd& socket) const;

  net::Loop& loop_;
  Logs& logs_;
  const JobSpec& spec_;
  std::map<pid_t, std::vector<Fd>> in_use_;
  std::map<Key, Bundle> bundles_;
  std::int64_t stored_step_ = -1;
  std::vector<std::function<void()>> on_idle_;
  std::atomic<bool> given_up_ = false;
  std::future<void> storing_;
};

}  // namespace convoy::launch
