#include <cmath>

#include "events/lines.h"
#include "launch/record/time_sheet.h"
#include "report/summary.h"
#include "support.h"

namespace convoy {
namespace {

using events::History;
using events::Sample;
using events::Use;
using launch::TimeSheet;

constexpr double kEpoch = 1.8e9;

events::Split split_of(std::initializer_list<std::pair<Use, double>> parts) {
  events::Split split;
  for (const auto& [use, seconds] : parts) split[use] = seconds;
  return split;
}

TimeSheet::Books ten_steps_from(double time) {
  return {.begun_at = time,
          .settled = split_of({{Use::kTraining, 10}}),
          .step = 10,
          .steps = 10,
          .is_in_loop = true};
}

TEST(TimeSheet, AHangAndTheWaitForAReplacementAreRecovery) {
  TimeSheet sheet(0, 100);
  sheet.start(0, 101);
  EXPECT_EQ(sheet.take({}, 104)->sample.spent, split_of({{Use::kStartUp, 1}}));
  TimeSheet::Books books = ten_steps_from(105);
  books.open[Use::kTraining] = 60;
  EXPECT_EQ(sheet.take(books, 175)->sample.spent,
            split_of({{Use::kStartUp, 4}, {Use::kTraining, 10}}));
  EXPECT_EQ(sheet.draft(books, 175).spent, books.open);
  sheet.end(books, 175, false);
  sheet.start(0, 177);
  const Sample after = sheet.take(ten_steps_from(180), 190)->sample;
  EXPECT_EQ(after.spent, split_of({{Use::kRedone, 1}, {Use::kRecovery, 64}, {Use::kTraining, 10}}));
  EXPECT_EQ(after.time, 190);
}

TEST(TimeSheet, ALongStartIsTakenForTrainingUntilAStepShowsOtherwise) {
  TimeSheet sheet(0, 100);
  History history;
  sheet.start(0, 100);
  history.add(sheet.take({}, 400)->sample);
  EXPECT_EQ(history.samples[0][0].spent, split_of({{Use::kTraining, 300}}));
  const TimeSheet::Entry entry = *sheet.take(ten_steps_from(402), 412);
  history.amend(0, entry.was_start_up, Use::kStartUp);
  EXPECT_EQ(history.samples[0][0].spent, split_of({{Use::kStartUp, 300}}));
  EXPECT_EQ(entry.sample.spent, split_of({{Use::kStartUp, 2}, {Use::kTraining, 10}}));
}

TEST(History, HoursOfSamplesAndFailuresStayBoundedAndKeepTheirSums) {
  constexpr int kLooks = 20'000;
  History history{{kEpoch}};
  for (int look = 1; look <= kLooks; ++look) {
    const double time = kEpoch + 2.0 * look;
    // Half way, the job falls back by 1,000 steps.
    const std::int64_t step = 10 * look - (look > kLooks / 2 ? 1000 : 0);
    bool is_full = history.add(Sample{time, 0, 0, 0, step, 10, split_of({{Use::kTraining, 2}})});
    is_full |= history.add(events::Values{time, step, {{"loss", {3, 10}}}});
    is_full |= history.add(events::Note{events::note::kFailure, {{"cause", "x"}}, time});
    if (is_full) history.thin();
  }
  const std::string text = lines_of(history);
  EXPECT_LE(std::ranges::count(text, '\n'),
            1 + History::kMostSamples + History::kMostValues + History::kMostNotes);
  const report::Summary summary = report::summarize(
      events::read_lines(text, [](const std::string& warning) { FAIL() << warning; }), kEpoch);
  EXPECT_NEAR(summary.time.total(), 2 * kLooks, 1e-3);
  EXPECT_NEAR(summary.time[Use::kRedone], 200, 1e-3);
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
      events::Split spent = split_of({{Use::kTraining, 1}});
      spent[rank == 2 ? Use::kData : Use::kCommunication] = extra(look);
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
  const auto gauges = std::make_unique<events::Gauges>();
  const auto take = [&] {
    events::Means means;
    gauges->take(means);
    return means;
  };
  for (const double value : {1.0, std::nan("")}) gauges->log("loss", value);
  EXPECT_TRUE(std::isnan(take().at("loss").value));
  for (const double value : {1, 2, 6}) gauges->log("loss", value);
  EXPECT_EQ(take().at("loss").value, 3);
  EXPECT_TRUE(take().empty());

  EXPECT_THAT(error_of([&] { gauges->log("a\nb", 0); }), HasSubstr("one line"));
  for (std::size_t i = 1; i < events::Gauges::kMostNames; ++i) gauges->log(std::to_string(i), 0);
  EXPECT_THAT(error_of([&] { gauges->log("more", 0); }), HasSubstr("up to 128 names"));
  gauges->log(events::kStepLoss, 4);
  EXPECT_EQ(take().at(events::kStepLoss).value, 4);
}

}  // namespace
}  // namespace convoy
