#pragma once

#include "report/lanes.h"

namespace convoy::report {

/// A rank that was steadily busy for longer with a step than the team's median worker.
struct SlowRank {
  std::size_t lane = 0;
  double factor = 1;   ///< Its time over the usual.
  double seconds = 0;  ///< For which it has kept the others waiting.
  double since = 0;
  double until = 0;
  bool is_by_data = false;  ///< Most of the difference is waiting for data.
};

/// The costliest first.
std::vector<SlowRank> find_slow_ranks(const std::vector<Lane>& lanes, double begin, double end,
                                      bool has_all_ranks);

}  // namespace convoy::report
