#pragma once

#include <condition_variable>

#include "ps/gradient_mean.h"
#include "ps/table_snapshot.h"

namespace convoy::ps {

inline constexpr std::size_t kMaxTables = 4096;

/// The rows of a client's last pull from each table. Its push of the same keys need not look for
/// them.
struct PulledRows {
  std::int64_t moves = 0;  ///< The registry's count at that time.
  std::map<std::string, std::pair<std::vector<Key>, std::optional<Table::Found>>> by_table;
};

/// What one client has pushed. It points into a frame.
struct Push {
  Change change = Change::kGradient;
  double rate_factor = 1;
  double scale = 1;             ///< For Change::kMeasured.
  std::vector<Update> updates;  ///< In the order of their tables' names.
  PulledRows* pulled = nullptr;
};

/// A server's tables, for any number of threads. A call that throws has changed no row.
class TableRegistry {
 public:
  TableRegistry(std::optional<std::uint64_t> memory_limit, const Parallel& parallel,
                const SnapshotLimits& limits)
      : budget_(memory_limit), parallel_(parallel), limits_(limits) {}

  void declare(const Spec& spec, bool is_new_rate = false);
  /// Calls `action` while no other thread uses any table.
  void inspect(const std::string& name, const std::function<void(const Table&)>& action);

  struct Pull {
    std::string table;
    Columns columns;
    bool create;
    Keys keys;
  };
  /// Writes an array of values for each pull. Returns whether it has created rows.
  bool pull(std::span<const Pull> pulls, Writer out, PulledRows& pulled);

  /// One step.
  void apply(const Push& push);
  /// One step by the mean of the trainers' pushes. For Change::kMeasure it only returns that mean's
  /// sum of squares. One thread at a time calls it.
  double apply_round(std::span<const Push* const> pushes);
  /// Throws if `apply` would for the push's contents.
  void check(const Push& push);

  /// How long a push should wait before it is applied, so that a running save keeps up. With
  /// `is_full` it must then ask again.
  struct Delay {
    Duration time{};
    bool is_full = false;
  };
  Delay push_delay();

  struct Status {
    std::string base;  ///< The stamp of the last save or load. Empty if no save can build on it.
    std::size_t rows = 0;
    std::size_t unsaved_rows = 0;
  };
  Status status();
  /// Since the last save or load, if there was one.
  [[nodiscard]] std::optional<std::int64_t> unsaved_steps() const;

  // The functions from here on may take long. All but `write_save` wait for a running save.

  std::size_t shrink(const std::string& name, const ShrinkOptions& options);

  /// Fixes the contents of a save. With a `parent`, which must be the base, it has only the rows
  /// that have changed since. The save is dropped unless `write_save` follows soon.
  std::shared_ptr<const TableSnapshot> begin_save(const std::string& stamp,
                                                  const std::string& parent);
  /// Throws a lost-peer error if this process does not have that save.
  checkpoint::Manifest write_save(const std::string& stamp,
                                  const std::function<checkpoint::Directory()>& open,
                                  const checkpoint::Label& label, Partition partition);

  struct Staged {
    std::size_t rows = 0;
    std::vector<std::string> unsaved;     ///< The tables that are declared, but not in the save.
    std::vector<std::string> undeclared;  ///< The tables that are in the save, but not declared.
  };
  /// Reads a full save and its incremental saves into staged tables, beside the present ones. With
  /// `is_again`, it first empties the tables that were loaded from the same save.
  Staged stage(const checkpoint::Directory& directory, const std::vector<checkpoint::Id>& chain,
               const std::string& stamp, bool is_again, Partition partition);
  /// The staged tables replace the present ones, or are dropped. Declared tables keep their
  /// options.
  void adopt(Adoption adoption);

  /// Drops a save that has not begun to be written. Call it before the server stops.
  void expire_unwritten_save();

 private:
  struct Entry {
    std::unique_ptr<Table> table;
    bool is_declared = false;  ///< Otherwise it came with a load.
    std::string loaded_from;   ///< The stamp of that save.
  };
  struct RunningSave {
    std::shared_ptr<TableSnapshot> snapshot;
    std::string stamp;
    std::int64_t steps = 0;
    TimePoint expires_at;  ///< Unless a thread has taken it.
    bool is_taken = false;
  };
  using TablesByName = std::map<std::string, std::unique_ptr<Table>>;
  using Lock = std::unique_lock<std::mutex>;

  Table& table_of(const std::string& name);
  void apply(Change change, std::span<const Update> updates, double rate_factor,
             PulledRows* pulled = nullptr);
  [[nodiscard]] Status status_while_owned() const;
  /// Waits until no save is running, and keeps others from beginning one.
  [[nodiscard]] Lock lock_out_saves();
  /// Returns whether there was one.
  bool drop_expired_save(Lock& lock);
  void end_save();

  Budget budget_;
  const Parallel& parallel_;
  SnapshotLimits limits_;

  FairMutex all_;           ///< Shared for pulls and pushes. It guards the next four.
  std::int64_t moves_ = 0;  ///< Grows whenever rows move or go.
  std::map<std::string, Entry> entries_;
  std::string base_;
  bool has_shrunk_ = false;  ///< An incremental save cannot say what is gone.
  std::atomic<std::int64_t> steps_ = 0;
  std::atomic<std::int64_t> steps_at_base_ = -1;
  std::vector<GradientMean> measured_;

  std::mutex slow_mutex_;  ///< For the functions that take long. It guards the next two.
  TablesByName staged_;
  std::string staged_base_;

  std::mutex save_mutex_;
  std::condition_variable save_ended_;
  std::optional<RunningSave> save_;
};

}  // namespace convoy::ps
