#pragma once

#include <convoy/ps_options.h>

#include "ps/protocol.h"

namespace convoy::ps {

inline constexpr std::int64_t kMaxDim = 65536;
inline constexpr int kMaxCount = 32767;  ///< A row's counts stop there.

/// A dense table is a sparse one whose keys count its blocks of this many floats. So the modes,
/// the optimizers and the saves are written once.
inline constexpr std::int64_t kDenseBlock = 256;

enum class Optimizer : std::uint8_t { kSgd, kAdagrad, kAdam, kRowwiseAdagrad };

/// A table's name, size and options. The constructor validates them.
class Spec {
 public:
  /// Throws, naming what is wrong.
  Spec(std::string name, std::int64_t dim, std::int64_t dense_size, TableOptions options);
  static Spec decode(std::string_view json);
  [[nodiscard]] std::string encode() const;
  /// With a rate that no scheduler changes.
  [[nodiscard]] Spec with_lr(double lr) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t dim() const { return dim_; }
  [[nodiscard]] std::size_t dense_size() const { return dense_size_; }
  [[nodiscard]] const TableOptions& options() const { return options_; }
  [[nodiscard]] Optimizer optimizer() const { return optimizer_; }
  [[nodiscard]] bool admits_all() const {
    return options_.admit_count == 1 && options_.admit_probability == 1;
  }

  /// In floats. A row is its weights, and then the optimizer's state.
  [[nodiscard]] std::size_t width(Columns columns = Columns::kBoth) const;
  /// How many of a row's leading floats can be merged by adding several trainers' changes. Adam's
  /// averages cannot be added, so in geo mode the last sender's values win.
  [[nodiscard]] std::size_t additive_width() const {
    return optimizer_ == Optimizer::kAdam ? dim_ : width();
  }

  /// Throws unless rows of `other`, which is described as `whose`, are rows of this.
  void check_same_rows(const Spec& other, const char* whose) const;
  /// Throws unless `floats` are `columns` for each of `keys`.
  void check_size(std::size_t floats, std::size_t keys, Columns columns) const;
  void check_finite(std::span<const float> values) const;

 private:
  [[nodiscard]] std::string describe() const;

  std::string name_;
  std::size_t dim_;
  std::size_t dense_size_;
  TableOptions options_;
  Optimizer optimizer_ = Optimizer::kSgd;
};

}  // namespace convoy::ps
