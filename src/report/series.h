#pragma once

// The page's timeline and curves, at a resolution that does not grow with the job.

#include "report/summary.h"

namespace convoy::report {

/// A row has, for each column and then for each use, a letter for its share: A is 0 and Z is all.
struct Timeline {
  int columns = 0;
  std::string all;
  std::vector<std::string> lanes;
};

struct Curve {
  std::string name;
  std::vector<double> seconds;  ///< Since the job's begin.
  std::vector<double> values;
  std::vector<std::int64_t> steps;  ///< Empty for the throughput.
};

Timeline timeline_of(const Summary& summary);

/// In steps a second.
Curve throughput_of(const Summary& summary);

/// One for each name that was logged.
std::vector<Curve> curves_of(const Summary& summary);

}  // namespace convoy::report
