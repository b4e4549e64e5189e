#include <cmath>
#include <fstream>

#include "ps/cluster.h"
#include "ps/saves.h"

namespace convoy::ps {
namespace {

const std::vector<std::string> kOptimizers{"sgd", "adagrad", "adam"};

void create_all(const Client& client) {
  for (const std::string& name : kOptimizers) client.create_table(name, 3, {name, 0.1});
  client.create_table("t", 1, {.lr = 1, .init_range = 0, .admit_count = 3});
  client.create_dense("dense", Floats(700, 1), {"adam"});
}

void step_on(const Client& client, const KeyList& keys, float phase) {
  Floats values(keys.size() * 3);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(phase + i);
  for (const std::string& name : kOptimizers) client.push(name, keys, values);
  push_ones(client, keys);
  client.push("dense", {}, Floats(700, phase));
}

std::vector<Floats> everything(const Client& client, int keys = 1000) {
  std::vector<Floats> all{Floats(700)};
  client.pull_dense("dense", all[0]);
  for (const char* name : {"sgd", "adagrad", "adam", "t"}) {
    const TableInfo info = client.info(name);
    all.push_back(rows_of(client, name, keys_below(keys)));
    all.push_back(state_of(client, name, keys_below(keys)));
    all.push_back({static_cast<float>(info.rows), static_cast<float>(info.steps)});
  }
  return all;
}

std::vector<checkpoint::Id> saves_in(const Folder& folder) {
  return checkpoint::Directory(folder.path, Environment()).list().committed();
}

TEST(Saves, FromTwoServersGiveThreeEveryRowAndItsState) {
  const Folder folder;
  const Cluster two(2);
  const Client before = two.client();
  create_all(before);
  step_on(before, keys_below(1000), 1);
  EXPECT_EQ(before.save(folder.path, 1), 3000 + 3);
  step_on(before, keys_below(50), 2);
  EXPECT_EQ(before.save(folder.path, 2), 150 + 3);

  for (const int count : {3, 2, 1}) {
    const Cluster other(count);
    const Client after = other.client();
    EXPECT_EQ(after.load(folder.path), 2);
    EXPECT_EQ(everything(after), everything(before));
    if (count > 1) continue;
    // They also go on alike, so the counts of steps and towards admission have come along.
    for (const Client& client : {before, after}) step_on(client, keys_below(100), 3);
    EXPECT_EQ(after.info("t").rows, 50);
    EXPECT_EQ(everything(after), everything(before));
  }
}

TEST(Saves, ALoadRollsBackLiveServersAndAShrinkIsNotUndone) {
  const Folder folder;
  const Cluster cluster(2);
  const Client client = cluster.client();
  EXPECT_EQ(client.load(folder.path), std::nullopt);
  client.create_table("t", 1, kCounter);
  push_ones(client, keys_below(100));
  push_ones(client, keys_below(10));
  client.save(folder.path, 1);
  EXPECT_EQ(client.shrink("t", {.min_count = 2}), 90);
  EXPECT_EQ(client.save(folder.path, 2), 10);
  push_ones(client, {1, 500});
  EXPECT_EQ(client.load(folder.path), 2);
  EXPECT_EQ(client.info("t").rows, 10);
  EXPECT_THAT(rows_of(client, "t", keys_below(10)), Each(-2));
}

TEST(Saves, RetentionKeepsWhatTheKeptOnesBuildOn) {
  const Folder folder;
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("t", 1, kCounter);
  push_ones(client, keys_below(100));
  for (std::size_t step = 0; step < Saves::kMaxChain + 2; ++step) {
    push_ones(client, {0});
    EXPECT_EQ(client.save(folder.path, step, {.keep = 2}), step % Saves::kMaxChain == 0 ? 100 : 1);
    EXPECT_EQ(saves_in(folder).size(), step <= Saves::kMaxChain ? step + 1 : 2);
  }
  EXPECT_EQ(client.save(folder.path, 99, {.incremental = false, .keep = 1}), 100);
  EXPECT_EQ(saves_in(folder).size(), 1);
}

TEST(Saves, ADamagedOneIsPassedOverAndAMismatchChangesNothing) {
  const Folder folder;
  const Cluster cluster(2);
  const Client client = cluster.client();
  create_all(client);
  step_on(client, keys_below(1000), 1);
  client.save(folder.path, 1);
  const std::vector<Floats> first = everything(client);
  step_on(client, keys_below(50), 2);
  client.save(folder.path, 2);
  std::fstream(concat(folder.path, '/', saves_in(folder)[0].name(), '/', checkpoint::part_name(1)))
          .seekp(-1, std::ios::end)
      << 'x';

  const Cluster three(3);
  EXPECT_EQ(three.client().load(folder.path), 1);
  EXPECT_EQ(everything(three.client()), first);

  const Cluster other(1);
  other.client().create_table("adam", 4, {"adam"});
  EXPECT_THAT(error_of([&] { std::ignore = other.client().load(folder.path); }),
              HasSubstr("is of dim 4 with adam, but the saved one is of dim 3"));
  EXPECT_THAT(error_of([&] { std::ignore = other.client().info("sgd"); }), HasSubstr("no table"));
}

TEST(Saves, AfterOneThatFailsTheNextIsFull) {
  const Folder folder;
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("t", 1, kCounter);
  push_ones(client, keys_below(100));
  client.save(folder.path, 1);
  push_ones(client, keys_below(10));
  const std::string obstacle = concat(folder.path, '/', checkpoint::Id{2, 1, 2}.name());
  std::ofstream(obstacle) << "a file where the folder should be";
  EXPECT_THAT(error_of([&] { client.save(folder.path, 2); }), HasSubstr("step 2 were not stored"));
  EXPECT_EQ(client.save(folder.path, 3), 100);
}

TEST(Saves, OfFormat2StayReadable) {
  for (const int servers : {2, 3}) {
    const Cluster cluster(servers);
    const Client client = cluster.client();
    ASSERT_EQ(client.load(CONVOY_FIXTURES "/tables-format-2"), 2);
    EXPECT_EQ(client.info("t").rows, 8);
    EXPECT_THAT(rows_of(client, "t", {-1, 2}), ElementsAre(0, 1, 3, 4));
    EXPECT_THAT(state_of(client, "t", {-1, 2}), ElementsAre(4, 0));
    client.push("t", KeyList{2}, Floats{0.5, 0});  // Its weight decay is 0.5.
    EXPECT_THAT(state_of(client, "t", {2}), ElementsAre(4));
  }
}

TEST(Saves, OfFormat1StayReadable) {
  const Cluster cluster(3);
  const Client client = cluster.client();
  ASSERT_EQ(client.load(CONVOY_FIXTURES "/tables-format-1"), 2);
  EXPECT_THAT(rows_of(client, "t", {-1, 2, 3}), ElementsAre(-1, 1, 3, 4, 5, 6));
  EXPECT_THAT(state_of(client, "t", {-1, 2}), ElementsAre(4, 9, 0, 0));
  // Where a key lives, and how its row starts, are part of the format.
  EXPECT_THAT(rows_of(client, "t", {77}), ElementsAre(0.001677171F, 0.0032430303F));
  const Cluster same(2);
  ASSERT_EQ(same.client().load(CONVOY_FIXTURES "/tables-format-1"), 2);
  EXPECT_EQ(same.client().info("t").rows, 8);
}

}  // namespace
}  // namespace convoy::ps
