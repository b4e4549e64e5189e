// The recovery decisions, one at a time. tests/simulation runs them together.

#include "launch/cluster/codec.h"
#include "recovery/lone_replacement.h"
#include "recovery/recovery_plan.h"
#include "recovery/step_decision.h"
#include "support.h"

namespace convoy::recovery {
namespace {

using Reports = std::vector<ReplicaReport>;
using Votes = std::vector<StepVote>;

TEST(PlanRecovery, TheMajorityAtTheHighestStepIsTheSource) {
  const Reports reports{{.step = 5, .checksum = 1},
                        {.step = 5, .checksum = 2},
                        {.step = 5, .is_saver = true, .checksum = 2},
                        {.step = 4, .checksum = 1},
                        {}};
  const RecoveryPlan plan = plan_recovery(reports, 0);
  EXPECT_EQ(plan.source, 1);
  EXPECT_EQ(plan.saver, 2);
  EXPECT_THAT(plan.receivers, ElementsAre(true, false, false, true, true));
  EXPECT_THAT(plan.drifted, ElementsAre(0));
}

TEST(PlanRecovery, WorkersFirstReachOneLoopAndThenOneThatRanTheEarlierLoopsLoads) {
  const Reports apart{{.loop = 0}, {.loop = 1}};
  EXPECT_EQ(plan_recovery(apart, 0).action, RecoveryPlan::Action::kSkipLoop);
  EXPECT_EQ(plan_recovery(apart, 1).action, RecoveryPlan::Action::kWait);
  const RecoveryPlan plan =
      plan_recovery(Reports{{.loop = 1, .has_earlier_loops = false}, {.loop = 1}}, 0);
  EXPECT_EQ(std::tuple(plan.action, plan.source), std::tuple(RecoveryPlan::Action::kLoad, 1));
}

TEST(DecideStep, ASignalStopsOneRankOfALiveJobAndAllRanksOfAnother) {
  const Votes votes{{}, {.signal = 15}};
  EXPECT_TRUE(decide_step(votes, 0, true).save && decide_step(votes, 0, true).regroup);
  EXPECT_EQ(decide_step(votes, 0, true).stop_signal, 0);
  EXPECT_EQ(decide_step(votes, 1, true).stop_signal, 15);
  EXPECT_EQ(decide_step(votes, 0, false).stop_signal, 15);
}

TEST(DecideStep, NothingIsSavedBetweenAccumulatedGradients) {
  const StepDecision decision =
      decide_step(Votes{{.signal = 15, .is_save_due = true}, {.is_accumulating = true}}, 0, false);
  EXPECT_TRUE(decision.is_save_deferred);
  EXPECT_FALSE(decision.save || decision.stop_signal != 0);
}

TEST(StoreFormat, ANodesRecordKeepsTheNamesAndTheMeaningOfVersion1) {
  const std::string stored =
      R"({"activity":5,"ailment":"a","failure":{"bystander":false,"consequence":"","evidence":"",)"
      R"("exit_code":102,"resumable":false,"stored_step":-1,"summary":"rank 1 joins","time":0},)"
      R"("generation":2,"highest_generation":2,"hosts_store":false,"is_in_loop":false,)"
      R"("leaving_with":-1,"member":{"address":"","id":"n","name":"","ports":[],"servers":0,)"
      R"("workers":1},"prepared_late":false,"run":"r","seat":{"generation":2,"nodes":{"max":1,)"
      R"("min":1},"rank":0,"restarts":3,"roster_size":1,"run":"r"},"terms":{"job_id":"","mode":"",)"
      R"("nodes":{"max":1,"min":1}},"version":1,"wanted_rank":-1})";
  const membership::NodeRecord record = launch::decode_record(stored);
  EXPECT_EQ(record.regroup_reason, "rank 1 joins");
  EXPECT_FALSE(record.failure);
  EXPECT_EQ(record.last_roster.restarts, 3);
  EXPECT_EQ(launch::encode(record), stored);
}

TEST(StoreFormat, AJobsStateKeepsTheNamesOfVersion1) {
  const std::string stored =
      R"({"completed":[],"dismissed":[{"exit_code":0,"id":"n","reason":"drained"}],"exit_code":0,)"
      R"("failure":null,"futile_failures":1,"generation":2,"is_ending":false,"is_live":true,)"
      R"("max_restarts":0,"nodes":{"max":1,"min":1},"phase":0,"reason":"","restarts":0,"roster":[],)"
      R"("run":"r","spares":[],"stored_step":-1,"terms":{"job_id":"","mode":"","nodes":{"max":1,)"
      R"("min":1}},"verdict":"v","verdicts":1,"version":1,"waiting":""})";
  EXPECT_EQ(launch::encode(launch::decode_state(stored)), stored);
}

TEST(LoneReplacement, NeedsAnOfferASignalAndProgress) {
  const membership::Failure killed{.exit_code = 137};
  LoneReplacement decision({.restarts_are_default = true}, {});
  EXPECT_FALSE(decision.replaces("server 0", killed, false));
  decision.note_offer("server 0", true);
  EXPECT_FALSE(decision.replaces("server 1", killed, false));
  EXPECT_FALSE(decision.replaces("server 0", {.exit_code = 1}, false));
  EXPECT_FALSE(decision.replaces("server 0", killed, true));
  for (const bool expected : {true, true, false})
    EXPECT_EQ(decision.replaces("server 0", killed, false), expected);
  decision.note_offer("server 0", true);
  EXPECT_TRUE(decision.replaces("server 0", killed, false));
  decision.note_offer("server 0", false);
  EXPECT_FALSE(decision.replaces("server 0", killed, false));
}

}  // namespace
}  // namespace convoy::recovery
