#include "ps/cluster.h"
#include "ps/server_connections.h"

namespace convoy::ps {
namespace {

TEST(Modes, ASynchronousStepIsTheMeanOfTheTrainersThatStillPush) {
  const Cluster cluster(2);
  cluster.train(3, [](const Client& client, int rank) {
    client.create_table("t", 1, kCounter);
    // Trainer 0 finishes after one step, and trainer 1 waits at the barrier after two.
    for (int step = 0; step <= rank; ++step)
      client.push("t", KeyList{7, rank}, Floats{6.0F * rank, 6});
    if (rank == 0) return;
    client.barrier();
    EXPECT_THAT(rows_of(client, "t", {0, 1, 2, 7}),
                ElementsAre(-2, -2 - 3, -2 - 3 - 6, -6 - 9 - 12));
    EXPECT_EQ(client.info("t").steps, 3);
  });
}

TEST(Modes, ATrainerThatDiesHoldsNobodyUp) {
  for (const Mode mode : {Mode::kSync, Mode::kAsync, Mode::kGeo}) {
    const Cluster cluster(2, {.grace = 10ms});
    const Client survivor = cluster.client(0, 2);
    survivor.set_mode({mode, 0, 1});
    survivor.create_table("t", 1, kCounter);
    auto dying =
        std::make_unique<ServerConnections>(ClientOptions{cluster.addresses, "secret", 2min, 2, 1});
    auto steps = std::async(std::launch::async, [&] {
      for (int step = 0; step < 4; ++step) push_ones(survivor, {1});
      survivor.barrier();
    });
    dying.reset();  // Without a goodbye.
    steps.get();
    EXPECT_THAT(rows_of(survivor, "t", {1}), ElementsAre(mode == Mode::kGeo ? -2 : -4));
    EXPECT_EQ(cluster.servers[0]->service().sync().counts().lost, 1);
  }
}

TEST(Modes, ABarrierWaitsForTheReplacementOfATrainerThatDiedInIt) {
  const Parallel parallel;
  TableRegistry registry(std::nullopt, parallel, {});
  TrainerSync sync(1h, registry);
  std::vector<int> passed;
  const auto arrive = [&](int rank) {
    sync.barrier(rank, "", 1h, [&passed, rank](const TrainerSync::Outcome& outcome) {
      if (!outcome.failure) passed.push_back(rank);
    });
  };
  const Greeting watching{.keeps_log = true, .is_replay = true};
  for (const int rank : {0, 1}) {
    sync.connect(rank, 2, {.keeps_log = true});
    sync.connect(rank, 2, watching);
    sync.begin_epoch(rank, 0, 0);
  }
  EXPECT_FALSE(sync.is_repeat(1));
  arrive(1);
  sync.disconnect(1, watching);  // The server reads nothing from the connection that waits.
  arrive(0);
  EXPECT_THAT(passed, ElementsAre());

  sync.connect(1, 2, {.keeps_log = true, .is_replacement = true});
  sync.connect(1, 2, watching);
  sync.begin_epoch(1, 0, 0);
  EXPECT_TRUE(sync.is_repeat(1));
  EXPECT_THAT(passed, ElementsAre());
  arrive(1);
  EXPECT_THAT(passed, ElementsAre(0, 1));
}

TEST(Modes, AnAsynchronousTrainerStaysWithinItsStaleness) {
  const Cluster cluster(2);
  cluster.train(2, [](const Client& client, int rank) {
    client.set_mode({Mode::kAsync, 3});
    client.create_table("t", 1, kCounter);
    // Only the bound lets trainer 1 start: trainer 0 gets in 3 pushes, and hangs in the fourth.
    while (rank == 1 && rows_of(client, "t", {0})[0] > -4) std::this_thread::yield();
    for (int done = 1; done <= 50; ++done) {
      const float other = -rows_of(client, "t", {1 - rank})[0];
      EXPECT_GE(other, done - 1 - 3);
      EXPECT_LE(other, done - 1 + 4);
      push_ones(client, {rank});
    }
    client.barrier();
    EXPECT_THAT(rows_of(client, "t", {0, 1}), Each(-50));
  });
}

TEST(Modes, GeoTrainersStepAloneAndSendTheMeanOfTheirDifferences) {
  const Cluster cluster(2);
  cluster.train(2, [&](const Client& client, int rank) {
    client.set_mode({.mode = Mode::kGeo, .geo_steps = 3});
    client.create_table("t", 1, kCounter);
    for (int step = 0; step < 2; ++step) push_ones(client, {rank, 9});
    EXPECT_THAT(rows_of(client, "t", {rank}), ElementsAre(-2));
    EXPECT_THAT(rows_of(cluster.client(), "t", {rank}), ElementsAre(0));
    push_ones(client, {rank, 9});
    EXPECT_THAT(rows_of(cluster.client(), "t", {rank}), ElementsAre(-1.5));
    push_ones(client, {rank, 9});
    client.barrier();
    EXPECT_THAT(rows_of(client, "t", {0, 1, 9}), ElementsAre(-2, -2, -4));
  });
}

TEST(Modes, GeoCarriesTheOptimizersStateThroughTheServers) {
  const Cluster cluster(2);
  for (const char* optimizer : {"adagrad", "adam"}) {
    std::map<Mode, Floats> results;
    for (const Mode mode : {Mode::kSync, Mode::kGeo}) {
      const Client client = cluster.client();
      const std::string table = concat(optimizer, static_cast<int>(mode));
      client.set_mode({.mode = mode, .geo_steps = 3});
      client.create_table(table, 1, {.optimizer = optimizer, .lr = 0.1, .init_range = 0});
      for (int step = 1; step <= 10; ++step) client.push(table, KeyList{1}, Floats{1.0F / step});
      client.barrier();
      results[mode] = state_of(client, table, {1});
      results[mode].push_back(rows_of(client, table, {1})[0]);
    }
    EXPECT_THAT(results[Mode::kGeo],
                testing::Pointwise(testing::FloatNear(1e-6), results[Mode::kSync]));
  }
}

TEST(Modes, AWaitThatRunsOutNamesTheTrainerAndAppliesNothing) {
  const Cluster cluster(1);
  const Client client({cluster.addresses, "secret", 50ms, 2, 0});
  client.create_table("t", 1, kCounter);
  EXPECT_THAT(error_of([&] { push_ones(client, {1}); }),
              HasSubstr("in a synchronous step for trainer 1, which is not connected"));
  EXPECT_EQ(client.info("t").steps, 0);
  client.set_mode({Mode::kAsync});
  EXPECT_THAT(error_of([&] { push_ones(client, {1}); }), HasSubstr("Give all trainers one mode"));
  EXPECT_THAT(error_of([&] { std::ignore = cluster.client(1, 3); }), HasSubstr("has 2 trainers"));
}

}  // namespace
}  // namespace convoy::ps
