// The job's time is cut into windows. A rank is slow in one if it needs kSlowFactor times the usual
// for a step, and steadily slow if that holds in a long row of windows. Figures are medians over
// such windows, so a single pause neither names a rank nor adds to its cost.

#include "report/slow_ranks.h"

#include "report/grid.h"

namespace convoy::report {
namespace {

constexpr int kWindows = 128;
constexpr double kSlowFactor = 1.15;
/// The row has this many windows and steps, and lasts a quarter of the rank's windows or this long.
constexpr std::size_t kFewestWindows = 4;
constexpr double kFewestSteps = 20;
constexpr double kLongRow = 600;
/// A rank that costs less than this share of the row's time makes no difference.
constexpr double kSmallestCost = 0.02;

struct Window {
  double steps = 0;
  double seconds = 0;
  double busy = 0;
  double loading = 0;
  double usual = 0;
  bool lacks_usual = false;
  double begin = 0;
  double end = 0;

  [[nodiscard]] double excess() const { return (busy - usual) / steps; }
};

double median_of(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

template <typename Figure>
double median_over(const std::vector<Window>& windows, const Figure& figure) {
  std::vector<double> values;
  std::ranges::transform(windows, std::back_inserter(values), figure);
  return median_of(std::move(values));
}

std::vector<Window> windows_of(const Lane& lane, const Grid& grid) {
  std::vector<Window> windows(grid.columns());
  for (const Slice& slice : lane.slices) {
    if (slice.steps == 0) continue;
    Window& window = windows[grid.column_at(slice.time)];
    if (window.steps == 0) window.begin = slice.begin();
    window.end = slice.time;
    window.steps += static_cast<double>(slice.steps);
    window.seconds += slice.spent.total();
    window.busy += slice.busy;
    window.loading += slice.loading;
    window.usual += slice.usual;
    window.lacks_usual |= slice.usual == 0;
  }
  return windows;
}

/// Only `job.steps` reports the whole team's usual time. For other loops, use the lanes at hand.
void fill_in_usual(std::vector<std::vector<Window>>& all, int column) {
  std::vector<double> times;
  for (const auto& windows : all) {
    if (windows[column].steps > 0) times.push_back(windows[column].busy / windows[column].steps);
  }
  const double usual = times.size() > 1 ? median_of(times) : 0;
  for (auto& windows : all) {
    if (windows[column].lacks_usual) windows[column].usual = usual * windows[column].steps;
  }
}

/// If a different rank is late in each step, every rank's mean exceeds the usual time, which is
/// made of medians. This raises the usual time by the factor that the ranks have in common.
void discount_jitter(std::vector<std::vector<Window>>& all, int column) {
  std::vector<double> factors;
  for (const auto& windows : all) {
    if (windows[column].usual > 0) factors.push_back(windows[column].busy / windows[column].usual);
  }
  const double common = factors.size() > 1 ? std::max(median_of(factors), 1.0) : 1;
  for (auto& windows : all) windows[column].usual *= common;
}

bool is_steady(const std::vector<Window>& row, std::size_t all_windows) {
  if (row.size() < kFewestWindows) return false;
  double steps = 0;
  for (const Window& window : row) steps += window.steps;
  const double cost =
      median_over(row, [](const Window& w) { return w.excess() * w.steps / w.seconds; });
  return steps >= kFewestSteps && cost >= kSmallestCost &&
         (row.size() * 4 >= all_windows || row.back().end - row[0].begin >= kLongRow);
}

std::optional<SlowRank> explain_lane(std::vector<Window> windows) {
  std::erase_if(windows, [](const Window& w) { return w.usual <= 0 || w.seconds <= 0; });
  std::vector<std::vector<Window>> rows(1);
  for (const Window& window : windows) {
    if (window.busy >= kSlowFactor * window.usual) {
      rows.back().push_back(window);
    } else {
      rows.emplace_back();
    }
  }
  if (std::ranges::none_of(rows, [&](const auto& row) { return is_steady(row, windows.size()); }))
    return std::nullopt;

  SlowRank slow;
  std::vector<Window> counted;
  for (const std::vector<Window>& row : rows) {
    if (row.size() < kFewestWindows) continue;
    const double excess = median_over(row, [](const Window& w) { return w.excess(); });
    for (const Window& window : row) slow.seconds += excess * window.steps;
    counted.insert(counted.end(), row.begin(), row.end());
  }
  slow.factor = median_over(counted, [](const Window& w) { return w.busy / w.usual; });
  slow.since = counted[0].begin;
  slow.until = counted.back().end;
  slow.is_by_data =
      median_over(counted, [](const Window& w) { return w.loading / (w.busy - w.usual); }) > 0.75;
  return slow;
}

}  // namespace

std::vector<SlowRank> find_slow_ranks(const std::vector<Lane>& lanes, double begin, double end,
                                      bool has_all_ranks) {
  const Grid grid(begin, end, kWindows);
  std::vector<std::vector<Window>> all;
  all.reserve(lanes.size());
  for (const Lane& lane : lanes) all.push_back(windows_of(lane, grid));
  for (int column = 0; column < kWindows; ++column) {
    fill_in_usual(all, column);
    if (has_all_ranks) discount_jitter(all, column);
  }
  std::vector<SlowRank> found;
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
    if (const std::optional<SlowRank> slow = explain_lane(std::move(all[lane])))
      found.emplace_back(*slow).lane = lane;
  }
  std::ranges::sort(found, std::greater(), &SlowRank::seconds);
  return found;
}

}  // namespace convoy::report
