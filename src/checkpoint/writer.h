#pragma once

#include "checkpoint/contents.h"
#include "checkpoint/directory_claim.h"
#include "checkpoint/saver_options.h"

namespace convoy::checkpoint {

/// The thread that stores one rank's parts. A save that it is too slow for is replaced by the next.
/// So the ranks' threads agree on which save to store, since each might store a different one.
class Writer {
 public:
  struct Task {
    Label label;
    std::shared_ptr<const Layout> layout;
    std::shared_ptr<const std::vector<TensorInfo>> tensors;
    std::optional<std::size_t> slot;
    Snapshot* snapshot = nullptr;
    std::unique_ptr<fs::Source> source;  ///< Null if the state could not be copied.
    bool is_dropped = false;             ///< The state changed during its copy, or a part was lost.
    OutsidePart outside;
    std::exception_ptr failure;  ///< Why it has no `source`, if that is known.
  };

  /// `peers` is for this thread alone. Only rank 0 has a `claim`, and no independent rank.
  Writer(Directory directory, const SaverOptions& options, std::shared_ptr<Peers> peers,
         DirectoryClaim* claim);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  /// Finishes storing. A failure that has not been thrown yet is reported through `notes`.
  ~Writer();

  /// The other ranks' threads wait for each sequence number, so even a failed task must be given.
  void submit(std::unique_ptr<Task> task);
  /// Waits until the save of that sequence number is over.
  void wait_for(std::int64_t sequence);
  bool is_over(std::int64_t sequence);
  /// Whether this thread knows that save to be committed.
  [[nodiscard]] bool has_committed(std::int64_t sequence) const { return committed_ == sequence; }

  /// Whether the slot is being stored, or is next.
  bool uses(std::size_t slot);
  /// Returns a slot for a new checkpoint: `preferred`, unless that is being stored or is next. A
  /// task that waited in the returned slot is dropped. With one slot it waits for the thread.
  std::size_t free_a_slot(std::size_t count, std::size_t preferred);

  /// Checkpoints that retention must not count. Call it while nothing is being stored.
  void note_damaged(const std::set<Id>& ids) { damaged_ = ids; }
  bool has_failed();
  void rethrow_failure();
  /// Whether a save was dropped since the last call.
  bool take_dropped() { return has_dropped_.exchange(false); }

 private:
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition);
  void write_in_turn();
  void store(Task& task);
  void warn_of_non_finite(const Task& task, const Retention& retention);

  Directory directory_;
  const SaverOptions& options_;
  std::shared_ptr<Peers> peers_;
  DirectoryClaim* claim_;
  std::set<Id> damaged_;
  Deduplicator deduplicator_;
  bool told_of_non_finite_ = false;
  std::atomic<bool> has_dropped_ = false;
  std::atomic<std::int64_t> committed_ = -1;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Task> waiting_;
  bool is_writing_ = false;
  std::optional<std::size_t> slot_in_use_;
  std::int64_t finished_ = 0;  ///< The sequence number of the last save that is over.
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread thread_;
};

/// "'a'", or "'a' and 2 more tensors".
std::string first_and_count(const std::vector<std::string>& names);

}  // namespace convoy::checkpoint
