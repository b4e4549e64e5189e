#pragma once

#include <atomic>
#include <shared_mutex>

#include "ps/part.h"

namespace convoy::ps {

inline constexpr std::size_t kMaxTables = 4096;

/// A server's tables, for any number of threads. Each table takes one batch at a time, and a save
/// or a load locks all tables. A call that throws has changed no row.
class TableRegistry {
 public:
  explicit TableRegistry(std::optional<std::uint64_t> memory_limit) : budget_(memory_limit) {}

  void declare(const Spec& spec, bool is_new_rate = false);
  /// Calls `action` with the table locked.
  void use(const std::string& name, const std::function<void(Table&)>& action);

  /// The updates of several tables, each named once and in order, as one step.
  void apply(Change change, std::span<const Update> updates);
  /// One step by the mean of several pushes of gradients. They are added in the order given.
  void apply_mean(std::span<const std::vector<Update>* const> pushes);
  /// Throws if `apply` would for their contents.
  void check(std::span<const Update> gradients);

  std::size_t shrink(const std::string& name, const ShrinkOptions& options);

  struct Status {
    std::string base;  ///< The stamp of the last save or load. Empty if no save can build on it.
    std::size_t rows = 0;
    std::size_t unsaved_rows = 0;
  };
  Status status();
  /// Since the last save or load, if there was one.
  [[nodiscard]] std::optional<std::int64_t> unsaved_steps() const;

  /// With a `parent`, which must be the base, only the rows that have changed since.
  Written save(const checkpoint::Directory& directory, const checkpoint::Id& id,
               const std::string& stamp, const std::string& parent, Partition partition);
  struct Staged {
    std::size_t rows = 0;
    std::vector<std::string> unsaved;     ///< The tables that are declared, but not in the save.
    std::vector<std::string> undeclared;  ///< The tables that are in the save, but not declared.
  };
  /// Reads a full save and its incremental saves into staged tables, beside the present ones. With
  /// `is_again`, it first empties the tables that were loaded from the same save.
  Staged stage(const checkpoint::Directory& directory, const std::vector<checkpoint::Id>& chain,
               const std::string& stamp, bool is_again, Partition partition);
  /// With `wanted`, the staged tables replace the present ones; otherwise they are dropped.
  /// Declared tables keep their options. They get the learning rate that was last set before the
  /// save, unless they are now declared with another rate.
  void adopt(bool wanted);

 private:
  struct Entry {
    std::mutex mutex;
    std::unique_ptr<Table> table;
    bool is_declared = false;  ///< Otherwise it came with a load.
    std::string loaded_from;   ///< The stamp of that save.
  };

  std::shared_lock<std::shared_mutex> share();
  std::unique_lock<std::shared_mutex> own();
  Entry& entry_of(const std::string& name);
  [[nodiscard]] Status status_while_owned() const;

  Budget budget_;
  std::mutex gate_;  ///< Lets whoever wants all tables go before later readers.
  std::shared_mutex all_;
  std::map<std::string, Entry> entries_;
  std::string base_;
  std::atomic<bool> has_shrunk_ = false;  ///< An incremental save cannot say what is gone.
  std::atomic<bool> has_had_base_ = false;
  std::atomic<std::int64_t> steps_since_base_ = 0;
  TablesByName staged_;
  std::string staged_base_;
};

}  // namespace convoy::ps
