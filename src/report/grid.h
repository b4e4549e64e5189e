#pragma once

#include <algorithm>

namespace convoy::report {

/// A span of time, cut into equal columns.
class Grid {
 public:
  Grid(double begin, double end, int columns)
      : begin_(begin), width_(std::max(end - begin, 1e-3) / columns), columns_(columns) {}

  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] double width() const { return width_; }
  [[nodiscard]] double start_of(int column) const { return begin_ + column * width_; }
  [[nodiscard]] int column_at(double time) const {
    return static_cast<int>(std::clamp((time - begin_) / width_, 0.0, columns_ - 1.0));
  }

  /// Calls `visit(column, share)` for each column that has a share of the time from `from` to `to`.
  template <typename Visit>
  void spread(double from, double to, const Visit& visit) const {
    for (int column = column_at(from); column <= column_at(to); ++column) {
      const double inside = std::min(to, start_of(column + 1)) - std::max(from, start_of(column));
      if (inside > 0) visit(column, inside / (to - from));
    }
  }

 private:
  double begin_;
  double width_;
  int columns_;
};

}  // namespace convoy::report
