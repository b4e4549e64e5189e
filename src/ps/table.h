#pragma once

#include "ps/rows.h"
#include "ps/spec.h"

namespace convoy::ps {

/// One table's part of a push. It points into a frame.
struct Update {
  std::string table;
  std::int64_t steps = 0;  ///< With differences: the updates that the sender has counted.
  Keys keys;
  std::span<const float> values;
};

/// One server's share of a table, for one thread at a time.
class Table {
 public:
  Table(Spec spec, Budget& budget);

  [[nodiscard]] const Spec& spec() const { return spec_; }
  /// Takes the options of a description of the same rows.
  void redeclare(Spec spec);

  void pull(Keys keys, Columns columns, bool create, float* out);

  /// Checks an update, and returns the memory that it needs. It changes nothing.
  std::uint64_t prepare(Change change, const Update& update);
  /// Right after `prepare` of the same update.
  void apply(Change change, const Update& update);

  /// Returns how many rows it has dropped.
  std::size_t shrink(const ShrinkOptions& options);

  Rows rows;
  Rows candidates;  ///< Keys that are counted towards their admission. They have no floats.
  std::int64_t steps = 0;
  double declared_lr = 0;   ///< Before any `set_lr`.
  std::size_t unsaved = 0;  ///< Of `rows`.

 private:
  [[nodiscard]] bool wins_draw(Key key) const;
  [[nodiscard]] bool would_admit(Key key) const;
  float* admit(Key key);
  float* find_or_create(Key key);
  void initialize(Key key, float* weights) const;
  void mark_unsaved(float* row);
  void add_differences(const float* values) const;

  Spec spec_;
  Budget& budget_;
  std::uint64_t seed_ = 0;
  std::vector<float*> found_;
};

/// What a row of a push holds.
constexpr Columns columns_of(Change change) {
  return change == Change::kDifference ? Columns::kBoth : Columns::kWeights;
}

}  // namespace convoy::ps
