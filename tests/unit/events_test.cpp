#include <cmath>

#include "launch/record/slot_accounting.h"
#include "report/summary.h"
#include "support.h"
#include "telemetry/lines.h"

namespace convoy {
namespace {

using launch::SlotAccounting;
using telemetry::History;
using telemetry::Sample;
using telemetry::TimeUse;

constexpr double kEpoch = 1.8e9;

telemetry::TimeSplit split_of(std::initializer_list<std::pair<TimeUse, double>> parts) {
  telemetry::TimeSplit split;
  for (const auto& [use, seconds] : parts) split[use] = seconds;
  return split;
}

SlotAccounting::Totals ten_steps_from(double time) {
  return {.begun_at = time,
          .settled = split_of({{TimeUse::kTraining, 10}}),
          .step = 10,
          .steps = 10,
          .is_in_loop = true};
}

TEST(SlotAccounting, AHangAndTheWaitForAReplacementAreRecovery) {
  SlotAccounting accounting(0, 100);
  accounting.start(0, 101);
  EXPECT_EQ(accounting.take({}, 104)->sample.spent, split_of({{TimeUse::kStartUp, 1}}));
  SlotAccounting::Totals totals = ten_steps_from(105);
  totals.open[TimeUse::kTraining] = 60;
  EXPECT_EQ(accounting.take(totals, 175)->sample.spent,
            split_of({{TimeUse::kStartUp, 4}, {TimeUse::kTraining, 10}}));
  EXPECT_EQ(accounting.draft(totals, 175).spent, totals.open);
  accounting.end(totals, 175, false);
  accounting.start(0, 177);
  const Sample after = accounting.take(ten_steps_from(180), 190)->sample;
  EXPECT_EQ(after.spent,
            split_of({{TimeUse::kRedone, 1}, {TimeUse::kRecovery, 64}, {TimeUse::kTraining, 10}}));
  EXPECT_EQ(after.time, 190);
}

TEST(SlotAccounting, ALongStartIsTakenForTrainingUntilAStepShowsOtherwise) {
  SlotAccounting accounting(0, 100);
  History history;
  accounting.start(0, 100);
  history.add(accounting.take({}, 400)->sample);
  EXPECT_EQ(history.samples[0][0].spent, split_of({{TimeUse::kTraining, 300}}));
  const SlotAccounting::Entry entry = *accounting.take(ten_steps_from(402), 412);
  history.amend(0, entry.was_start_up, TimeUse::kStartUp);
  EXPECT_EQ(history.samples[0][0].spent, split_of({{TimeUse::kStartUp, 300}}));
  EXPECT_EQ(entry.sample.spent, split_of({{TimeUse::kStartUp, 2}, {TimeUse::kTraining, 10}}));
}

TEST(History, HoursOfSamplesAndFailuresStayBoundedAndKeepTheirSums) {
  constexpr int kLooks = 20'000;
  History history{{kEpoch}};
  for (int look = 1; look <= kLooks; ++look) {
    const double time = kEpoch + 2.0 * look;
    // Half way, the job falls back by 1,000 steps.
    const std::int64_t step = 10 * look - (look > kLooks / 2 ? 1000 : 0);
    bool is_full =
        history.add(Sample{time, 0, 0, 0, step, 10, split_of({{TimeUse::kTraining, 2}})});
    is_full |= history.add(telemetry::Values{time, step, {{"loss", {3, 10}}}});
    is_full |= history.add(telemetry::Note{telemetry::note::kFailure, {{"cause", "x"}}, time});
    if (is_full) history.thin();
  }
  const std::string text = lines_of(history);
  EXPECT_LE(std::ranges::count(text, '\n'),
            1 + History::kMostSamples + History::kMostValues + History::kMostNotes);
  const report::Summary summary = report::summarize(
      telemetry::read_lines(text, [](const std::string& warning) { FAIL() << warning; }), kEpoch);
  EXPECT_NEAR(summary.time.total(), 2 * kLooks, 1e-3);
  EXPECT_NEAR(summary.time[TimeUse::kRedone], 200, 1e-3);
  EXPECT_EQ(summary.count(report::Incident::Kind::kFailure), kLooks);
  EXPECT_EQ(summary.last_values().at("loss"), 3);
}

/// Four ranks with ten steps in each of 100 samples. `extra` gives rank 2's further busy time.
report::Summary four_ranks(const std::function<double(int)>& extra) {
  History history{{kEpoch}};
  double time = kEpoch;
  for (int look = 1; look <= 100; ++look) {
    time += 1 + extra(look);
    for (int rank = 0; rank < 4; ++rank) {
      telemetry::TimeSplit spent = split_of({{TimeUse::kTraining, 1}});
      spent[rank == 2 ? TimeUse::kData : TimeUse::kCommunication] = extra(look);
      history.add(Sample{time, rank, rank, 0, std::int64_t{10} * look, 10, spent});
    }
  }
  return report::summarize({history}, time);
}

TEST(SlowRanks, OneThatTurnsSlowIsNamedWithItsCost) {
  const report::Summary summary = four_ranks([](int look) { return look > 50 ? 0.5 : 0; });
  ASSERT_EQ(summary.slow_ranks.size(), 1);
  const report::SlowRank& slow = summary.slow_ranks[0];
  EXPECT_EQ(summary.lanes[slow.lane].rank, 2);
  EXPECT_NEAR(slow.factor, 1.5, 0.01);
  EXPECT_NEAR(slow.seconds, 25, 0.6);
  EXPECT_TRUE(slow.is_by_data);
}

TEST(SlowRanks, PausesAndSmallDifferencesNameNobody) {
  EXPECT_TRUE(four_ranks([](int look) { return look % 20 == 0 ? 5 : 0; }).slow_ranks.empty());
  EXPECT_TRUE(four_ranks([](int) { return 0.05; }).slow_ranks.empty());
}

TEST(Gauges, GiveTheMeanSinceTheyWereLastTaken) {
  const auto gauges = std::make_unique<telemetry::Gauges>();
  const auto take = [&] {
    telemetry::Means means;
    gauges->take(means);
    return means;
  };
  for (const double value : {1.0, std::nan("")}) gauges->log("loss", value);
  EXPECT_TRUE(std::isnan(take().at("loss").value));
  for (const double value : {1, 2, 6}) gauges->log("loss", value);
  EXPECT_EQ(take().at("loss").value, 3);
  EXPECT_TRUE(take().empty());

  EXPECT_THAT(error_of([&] { gauges->log("a\nb", 0); }), HasSubstr("one line"));
  for (std::size_t i = 1; i < telemetry::Gauges::kMostNames; ++i) gauges->log(std::to_string(i), 0);
  EXPECT_THAT(error_of([&] { gauges->log("more", 0); }), HasSubstr("up to 128 names"));
  gauges->log(telemetry::kStepLoss, 4);
  EXPECT_EQ(take().at(telemetry::kStepLoss).value, 4);
}

}  // namespace
}  // namespace convoy
