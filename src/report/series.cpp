#include "report/series.h"

#include <cmath>

#include "report/grid.h"

namespace convoy::report {
namespace {

constexpr int kMostCells = 250'000;
constexpr int kFewestColumns = 100;
constexpr int kMostColumns = 500;
constexpr int kThroughputPoints = 200;
constexpr int kCurvePoints = 600;

std::string letters_of(const std::vector<TimeSplit>& row) {
  std::string letters;
  letters.reserve(row.size() * telemetry::kUses);
  for (const TimeSplit& cell : row) {
    const double total = cell.total();
    for (const double seconds : cell.seconds)
      letters += static_cast<char>('A' + (total > 0 ? std::lround(25 * seconds / total) : 0));
  }
  return letters;
}

}  // namespace

Timeline timeline_of(const Summary& summary) {
  const int lanes = std::max(static_cast<int>(summary.lanes.size()), 1);
  const Grid grid(summary.begin, summary.end,
                  std::clamp(kMostCells / lanes, kFewestColumns, kMostColumns));
  Timeline timeline{grid.columns()};
  timeline.lanes.reserve(summary.lanes.size());
  std::vector<TimeSplit> all(grid.columns());
  for (const Lane& lane : summary.lanes) {
    std::vector<TimeSplit> row(grid.columns());
    for (const Slice& slice : lane.slices) {
      grid.spread(slice.begin(), slice.time, [&](int column, double share) {
        row[column].add(slice.spent, share);
        all[column].add(slice.spent, share);
      });
    }
    timeline.lanes.push_back(letters_of(row));
  }
  timeline.all = letters_of(all);
  return timeline;
}

/// All ranks take the same steps, except those being replaced, so this uses the fastest rank.
Curve throughput_of(const Summary& summary) {
  const Grid grid(summary.begin, summary.end, kThroughputPoints);
  std::vector<double> fastest(grid.columns(), -1);
  for (const Lane& lane : summary.lanes) {
    std::vector<double> steps(grid.columns());
    std::vector<double> seconds(grid.columns());
    for (const Slice& slice : lane.slices) {
      grid.spread(slice.begin(), slice.time, [&](int column, double share) {
        steps[column] += static_cast<double>(slice.steps) * share;
        seconds[column] += slice.spent.total() * share;
      });
    }
    for (int column = 0; column < grid.columns(); ++column) {
      if (seconds[column] > grid.width() / 2)
        fastest[column] = std::max(fastest[column], steps[column] / seconds[column]);
    }
  }
  // The time since the last step of a job that runs may yet turn out to be a step.
  const double known_until =
      summary.state == State::kRunning ? summary.last_step_time : summary.end;
  Curve curve{"steps a second"};
  for (int column = 0; summary.step && column < grid.column_at(known_until); ++column) {
    curve.seconds.push_back((column + 0.5) * grid.width());
    curve.values.push_back(std::max(fastest[column], 0.0));
  }
  return curve;
}

std::vector<Curve> curves_of(const Summary& summary) {
  struct Point {
    telemetry::Mean mean;
    double time = 0;
    std::int64_t step = 0;
  };
  const Grid grid(summary.begin, summary.end, kCurvePoints);
  std::map<std::string, std::vector<Point>> by_name;
  for (const telemetry::Values& entry : summary.values) {
    for (const auto& [name, mean] : entry.means) {
      std::vector<Point>& points = by_name[name];
      if (points.empty() || grid.column_at(points.back().time) != grid.column_at(entry.time))
        points.emplace_back();
      points.back().mean.add(mean);
      points.back().time = entry.time;
      points.back().step = entry.step;
    }
  }
  std::vector<Curve> curves;
  for (const auto& [name, points] : by_name) {
    Curve& curve = curves.emplace_back(Curve{name});
    for (const Point& point : points) {
      curve.seconds.push_back(point.time - summary.begin);
      curve.values.push_back(point.mean.value);
      curve.steps.push_back(point.step);
    }
  }
  return curves;
}

}  // namespace convoy::report
