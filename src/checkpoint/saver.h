#pragma once

#include "checkpoint/comparison.h"
#include "checkpoint/slots.h"

namespace convoy::checkpoint {

struct SaverOptions {
  int keep = 3;
  std::optional<std::uint64_t> memory_limit;
  int neighbours = 1;  ///< How many ranks share this machine's memory.
  std::string run;
  std::int64_t generation = 0;

  Notes notes = [](const std::string&) {};
  /// Called with the descriptor of each snapshot, before its first use.
  std::function<void(int)> on_snapshot = [](int) {};
  /// Called on another thread for each committed save, with the time that storing it took.
  std::function<void(const Label&, Duration)> on_stored = [](const Label&, Duration) {};
};

/// Copies a state into a snapshot, and stores it on a thread of its own.
///
/// While one snapshot is being stored, new saves go into the other, each replacing the one before.
/// The ranks' writer threads agree on which save to store next, since otherwise each might store a
/// different one.
class Saver {
 public:
  /// All ranks construct it together, which claims the directory. `writers` is a second
  /// communicator among the same ranks, for the writer thread.
  Saver(Directory directory, SaverOptions options, std::shared_ptr<Peers> callers,
        std::shared_ptr<Peers> writers);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// Finishes storing. A failure that has not been thrown yet is reported through `notes`.
  ~Saver();

  /// Readies memory for such a state, and `more` bytes of it that do not exist yet.
  void prepare(const std::vector<TensorInfo>& tensors, std::uint64_t more = 0);

  /// All ranks call it together. Throws on all if `capture` throws on one, or if an earlier save
  /// has failed since; the next call then tries again.
  void save(std::int64_t step, const std::function<std::shared_ptr<Contents>()>& capture);

  /// Checkpoints that retention must not count. Call it while nothing is being stored.
  void note_damaged(const std::set<Id>& ids) { damaged_ = ids; }

  /// Whether the next `save` or `wait` will throw for an earlier save.
  bool has_failed();

  /// Returns once the last save is committed, or throws the error that prevented that.
  void wait();

 private:
  struct Task {
    Label label;
    std::shared_ptr<const Layout> layout;
    std::shared_ptr<const std::vector<TensorInfo>> tensors;
    std::optional<std::size_t> slot;
    Snapshot* snapshot = nullptr;
    std::unique_ptr<fs::Source> source;
  };

  void follow_layout(const std::vector<TensorInfo>& tensors);
  void check_alike(const std::vector<std::string>& summaries, const std::string& structure);
  void compare_ranks(Contents& contents, std::uint64_t structure);
  void fill(Task& task, const std::shared_ptr<Contents>& contents);
  void rethrow_failure();
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition);
  void write_in_turn();
  void store(Task& task);
  void warn_of_non_finite(const Task& task, const Retention& retention);

  Directory directory_;
  SaverOptions options_;
  std::shared_ptr<Peers> callers_;
  std::shared_ptr<Peers> writers_;
  std::optional<DirectoryLock> claim_;
  std::set<Id> damaged_;
  /// Only the writer thread uses it, until that has ended.
  std::optional<std::size_t> last_stored_slot_;
  Id last_;
  RankComparison comparison_;
  bool told_of_differences_ = false;
  bool told_of_non_finite_ = false;  ///< Only the writer thread uses it.
  std::shared_ptr<const std::vector<TensorInfo>> tensors_;
  std::shared_ptr<const Layout> layout_;
  Slots slots_;
  std::array<bool, 2> announced_{};
  bool told_of_shortage_ = false;
  std::shared_ptr<std::atomic<bool>> state_moved_on_;  ///< For a save that has no snapshot.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Task> waiting_;
  bool is_writing_ = false;
  std::optional<std::size_t> slot_in_use_;
  std::int64_t finished_ = 0;  ///< The sequence number of the last save that is over.
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread writer_;
};

}  // namespace convoy::checkpoint
