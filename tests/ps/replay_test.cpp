// A lost server's replacement, and the trainers' logs.

#include <cmath>
#include <random>

#include "ps/client_state.h"
#include "ps/cluster.h"
#include "ps/saves.h"

namespace convoy::ps {
namespace {

Client logging_trainer(const Cluster& cluster, int rank, int trainers,
                       std::uint64_t limit = 1 << 30) {
  return Client(std::make_shared<Client::State>(
      ClientOptions{cluster.addresses, "secret", 2min, trainers, rank}, RecoveryOptions{limit}));
}

/// As a loop's checkpoint does it.
void save_together(const Client& client, const std::string& directory, int step) {
  Client::State& state = client.state();
  const auto turn = state.turn();
  state.barrier();
  Saves saves(state.links, directory);
  std::optional<Saves::Begun> save;
  if (state.links.options().rank == 0) save = saves.begin(step, true);
  const std::string stamp = state.barrier(save ? save->lineage.stamp : "");
  state.links.mark_save(stamp);
  const bool is_stored =
      save && error_of([&] { saves.store(*save, [](auto ids) { return ids; }); }) == kNoError;
  if (!state.barrier(is_stored ? "stored" : "").empty()) state.links.on_stored(directory, stamp)();
}

/// Three trainers with unequal numbers of batches. A thread replaces servers at random steps.
std::vector<Floats> train_through_losses(int seed, int losses) {
  constexpr int kEpochs = 6;
  constexpr int kSteps = 10;
  const Folder folder;
  Cluster cluster(2);
  std::atomic<int> progress = 0;
  std::atomic<bool> is_calm = false;
  auto faults = std::async(std::launch::async, [&] {
    std::mt19937 random(seed);
    for (int loss = 0; loss < losses; ++loss) {
      const int step = 1 + (kEpochs * kSteps - 1) * loss / losses;
      while (progress < step + static_cast<int>(random() % 2)) std::this_thread::yield();
      cluster.replace(random() % 2);
    }
    is_calm = true;
  });
  std::vector<Floats> result;
  std::array<std::future<void>, 3> trainers;
  const auto train = [&](int rank) {
    const Client client = logging_trainer(cluster, rank, 3);
    client.create_table("rows", 3, {.optimizer = "adam", .admit_probability = 0.5});
    client.create_table("t", 1, {.optimizer = "adagrad"});
    client.barrier();
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
      for (int step = 0; step < kSteps - rank; ++step) {
        const KeyList keys{step, epoch * 7 + step * rank, 100 + rank};
        Floats values = rows_of(client, "rows", keys, true);
        for (float& value : values) value = std::sin(1 + value * 100 + static_cast<float>(rank));
        client.push("rows", keys, values);
        rows_of(client, "t", {1000 + epoch * kSteps + step}, true);
        push_ones(client, keys);
        if (rank == 0) ++progress;
      }
      client.barrier();
      if (rank == 0 && epoch == 2) client.set_lr("rows", 0.3);
      if (rank == 1 && epoch == 3) std::ignore = client.shrink("rows", {.min_count = 3});
      if (epoch % 2 == 1) save_together(client, folder.path, epoch);
      client.barrier();
    }
    while (!is_calm) std::this_thread::yield();
    client.barrier();
    if (rank == 0) {
      for (const char* table : {"rows", "t"}) {
        result.push_back(rows_of(client, table, keys_below(110)));
        result.push_back(state_of(client, table, keys_below(110)));
        result.push_back({static_cast<float>(client.info(table).rows)});
      }
    }
    client.barrier();
  };
  for (int rank = 0; rank < 3; ++rank)
    trainers.at(rank) = std::async(std::launch::async, train, rank);
  for (auto& trainer : trainers) EXPECT_EQ(error_of([&] { trainer.get(); }), kNoError);
  progress = INT32_MAX;
  faults.get();
  return result;
}

TEST(Replay, LostServersLeaveTheBitsOfAnUnbrokenRun) {
  const std::vector<Floats> unbroken = train_through_losses(0, 0);
  ASSERT_EQ(unbroken.size(), 6);
  for (const int seed : {1, 2, 3}) EXPECT_EQ(train_through_losses(seed, 20), unbroken) << seed;
}

TEST(Replay, ARowThatAPullHasCreatedDuringOneLossOutlivesTheNext) {
  Cluster cluster(2);
  const Client client = logging_trainer(cluster, 0, 1);
  client.create_table("t", 1, kCounter);
  cluster.servers[1].reset();
  Floats rows(20);
  auto pulling = std::async(std::launch::async, [&] { client.pull("t", keys_below(20), rows); });
  // Once the first server has the pull, it is in the log. So the second gets it twice.
  while (cluster.servers[0]->service().registry().status().rows == 0 &&
         pulling.wait_for(1ms) != std::future_status::ready) {
  }
  cluster.replace(1);
  pulling.get();
  cluster.replace(1);
  EXPECT_EQ(client.info("t").rows, 20);
}

TEST(Replay, KeepsTheRowsThatAPullCreatedBeforeItFailed) {
  Cluster cluster(1, {.memory_limit = 100'000});
  const Client client = logging_trainer(cluster, 0, 1);
  client.create_table("narrow", 1, kCounter);
  client.create_table("wide", 2000, kCounter);
  const KeyList keys = keys_below(20);
  Floats narrow(keys.size());
  Floats wide(keys.size() * 2000);
  const std::vector<Client::Lookup> lookups{{"narrow", keys, narrow}, {"wide", keys, wide}};
  EXPECT_THAT(error_of([&] { client.pull(lookups); }), HasSubstr("'wide'"));
  ASSERT_EQ(client.info("narrow").rows, 20);
  cluster.replace(0);
  EXPECT_EQ(client.info("narrow").rows, 20);
  EXPECT_EQ(client.info("wide").rows, 0);
}

TEST(Replay, SaysWhyItCannotReachBackUntilTheNextSave) {
  const Folder folder;
  for (const bool saves_again : {false, true}) {
    Cluster cluster(1);
    const Client client = logging_trainer(cluster, 0, 1, 10'000);
    client.create_table("t", 1, kCounter);
    for (int step = 0; step < 20; ++step) push_ones(client, keys_below(100));
    if (saves_again) save_together(client, folder.path, 1);
    push_ones(client, {1});
    cluster.replace(0);
    if (saves_again) {
      EXPECT_THAT(rows_of(client, "t", {0, 1}), ElementsAre(-20, -21));
    } else {
      EXPECT_THAT(error_of([&] { push_ones(client, {1}); }), HasSubstr("passed the limit of 9.8"));
    }
  }
}

TEST(Replay, IsRefusedAfterAPushThatWasAppliedAndThenTimedOut) {
  Cluster cluster(1);
  const Client client(std::make_shared<Client::State>(
      ClientOptions{cluster.addresses, "secret", 2s, 2, 0}, RecoveryOptions{1 << 30}));
  client.create_table("t", 1, kCounter);
  client.set_mode({.mode = Mode::kAsync, .staleness = 0});
  EXPECT_THAT(error_of([&] { push_ones(client, {1}); }), HasSubstr("the bound on staleness"));
  EXPECT_THAT(rows_of(client, "t", {1}), ElementsAre(-1));
  cluster.replace(0);
  EXPECT_THAT(error_of([&] { rows_of(client, "t", {1}); }), HasSubstr("a push has timed out"));
}

TEST(Replay, IsRefusedAfterAChangeThatNoTrainerHasLogged) {
  Cluster cluster(1);
  const Client client = logging_trainer(cluster, 0, 1);
  client.create_table("t", 1, kCounter);
  cluster.client().assign("t", KeyList{5}, Floats{7});
  client.barrier();
  cluster.replace(0);
  EXPECT_THAT(error_of([&] { push_ones(client, {1}); }), HasSubstr("is no trainer has changed"));
}

}  // namespace
}  // namespace convoy::ps
