#pragma once

#include "ps/parallel.h"
#include "ps/saved_rows.h"
#include "ps/spec.h"

namespace convoy::ps {

/// One table's part of a push. It points into a frame.
struct Update {
  std::string table;
  std::int64_t steps = 0;  ///< With differences: the updates that the sender has counted.
  Keys keys;
  std::span<const float> values;
};

/// One server's share of a table.
///
/// Any number of threads may pull, push and scan side by side: one lock guards the index, and each
/// stripe of keys has a lock for its rows. All else needs the table to itself.
class Table {
 public:
  Table(Spec spec, Budget& budget, const Parallel& parallel);

  [[nodiscard]] const Spec& spec() const { return spec_; }
  /// Takes the options of a description of the same rows.
  void redeclare(Spec spec);

  /// The rows of a batch.
  struct Found {
    Stripes stripes;
    std::vector<float*> rows;  ///< Null for a key that has none.
    std::size_t missing = 0;
    bool has_created = false;
    std::uint64_t bytes = 0;  ///< The memory that an update needs.
  };
  Found pull(Keys keys, Columns columns, bool create, float* out);

  /// Throws if `prepare` would for the update's contents.
  void check(Change change, const Update& update) const;
  /// Checks an update, and finds its rows. It changes nothing.
  Found prepare(Change change, const Update& update);
  /// `rate_factor` is the scheduler's.
  void apply(Change change, const Update& update, Found& found, double rate_factor);

  /// Returns how many rows it has dropped.
  std::size_t shrink(const ShrinkOptions& options);

  /// SavedRows::scan of `rows` or `candidates`, under the locks that it needs.
  std::size_t scan(SavedRows& of, std::byte* out, std::size_t most);

  SavedRows rows;
  SavedRows candidates;  ///< Keys that are counted towards their admission. They have no floats.
  std::atomic<std::int64_t> steps = 0;
  double declared_lr = 0;  ///< Before any `set_lr`.

 private:
  struct alignas(64) StripeLock {
    std::mutex mutex;
  };

  /// Gets some rows of one stripe, which is locked, and the position of the first in the batch.
  using RowsAction = std::function<void(std::size_t, std::span<float*>)>;

  /// Calls `action`, if there is one, on the rows as they are found.
  Found find(Keys keys, std::size_t width, const RowsAction& action = {});
  void for_stripes(Found& found, std::size_t width, const RowsAction& action);
  [[nodiscard]] bool would_admit(Key key, std::int64_t step) const;
  float* admit(Key key, std::int64_t step);
  float* create(Key key);
  void add_missing(Change change, Keys keys, Found& found, std::int64_t step);
  void initialize(Key key, float* weights) const;

  Spec spec_;
  Budget& budget_;
  const Parallel& parallel_;
  std::uint64_t seed_ = 0;
  FairMutex index_;  ///< Also guards the candidates.
  std::vector<StripeLock> locks_;
};

/// What a row of a push holds.
constexpr Columns columns_of(Change change) {
  return change == Change::kDifference ? Columns::kBoth : Columns::kWeights;
}

}  // namespace convoy::ps
