#pragma once

#include "ps/table.h"

namespace convoy::ps {

/// The mean of several trainers' gradients for one table. They are added in the order given.
class GradientMean {
 public:
  /// `count` also counts the trainers that have no gradient for this table.
  GradientMean(std::span<const Update* const> updates, std::size_t count, std::size_t dim,
               const Parallel& parallel);

  void scale(float factor);
  [[nodiscard]] Update update() const { return {table_, 0, keys_, values_}; }

 private:
  std::string table_;
  std::vector<Key> keys_;
  std::vector<float> values_;
};

}  // namespace convoy::ps
