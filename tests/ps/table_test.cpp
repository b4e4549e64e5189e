#include <cmath>

#include "ps/cluster.h"

namespace convoy::ps {
namespace {

TEST(Rows, KeepEveryKeyApartThroughGrowthAndShrinking) {
  Budget budget;
  Rows rows(1, budget);
  KeyList keys{0, -1, INT64_MIN, INT64_MAX};
  keys.reserve(100'004);
  for (Key i = 1; i <= 100'000; ++i) keys.push_back(i << (i % 2 == 0 ? 40 : 0));
  for (std::size_t i = 0; i < keys.size(); ++i) *rows.add(keys[i]) = static_cast<float>(i);
  rows.keep_if([](const float* row) { return static_cast<int>(*row) % 3 != 0; });

  std::vector<float*> found;
  EXPECT_EQ(rows.find(keys, found), (keys.size() + 2) / 3);
  for (std::size_t i = 0; i < keys.size(); ++i)
    ASSERT_EQ(found[i] == nullptr ? -1 : *found[i], i % 3 == 0 ? -1.0F : static_cast<float>(i));
  EXPECT_LT(rows.bytes(), rows.size() * (sizeof(Key) + sizeof(float) + 12));
}

TEST(Rows, TellKeysApartWhoseHashesLookAlikeInTheIndex) {
  // Undoes `mix`, to make more keys than a bucket holds that differ in no bit that the index uses.
  const auto key_with_hash = [](std::uint64_t x) {
    x = (x ^ (x >> 31) ^ (x >> 62)) * 0x319642b2d24d8ec3;
    x = (x ^ (x >> 27) ^ (x >> 54)) * 0x96de1b173f119089;
    return static_cast<Key>(x ^ (x >> 30) ^ (x >> 60));
  };
  KeyList keys(100);
  for (std::uint64_t i = 0; i < keys.size(); ++i) keys[i] = key_with_hash(UINT32_MAX + (i << 44));
  ASSERT_EQ(mix(keys[1]), UINT32_MAX + (1ULL << 44));
  Budget budget;
  Rows rows(1, budget);
  std::vector<float*> added(keys.size());
  for (std::size_t i = 1; i < keys.size(); ++i) added[i] = rows.add(keys[i]);
  std::vector<float*> found;
  EXPECT_EQ(rows.find(keys, found), 1);
  EXPECT_EQ(found, added);
}

TEST(Table, NewRowsFollowFromTheKeyAloneAndEvaluationStoresNone) {
  const Cluster one(1);
  const Cluster three(3);
  const Client a = one.client();
  const Client b = three.client();
  for (const Client& client : {a, b}) client.create_table("t", 5, {.init_range = 0.5});
  b.create_table("other", 5, {.init_range = 0.5});
  const KeyList keys = keys_below(300);

  const Floats peeked = rows_of(a, "t", keys);
  EXPECT_EQ(a.info("t").rows, 0);
  EXPECT_EQ(rows_of(b, "t", keys, true), peeked);
  EXPECT_EQ(b.info("t").rows, 300);
  EXPECT_NE(rows_of(b, "other", keys), peeked);
  EXPECT_THAT(peeked, Each(testing::FloatNear(0, 0.5)));
  EXPECT_NEAR(std::accumulate(peeked.begin(), peeked.end(), 0.0) / 1500, 0, 0.03);
  for (const auto& server : three.servers)
    EXPECT_GT(server->service().registry().status().rows, 70);
}

TEST(Table, AddsTheGradientsOfEqualKeysBeforeOneUpdate) {
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("t", 19, {.optimizer = "adagrad", .lr = 0.5, .init_range = 0});
  client.push("t", KeyList{4, 9, 4}, Floats(57, 1.5));
  EXPECT_THAT(rows_of(client, "t", {4, 9}), Each(-0.5));
  EXPECT_THAT(state_of(client, "t", {4}), Each(9));
  EXPECT_THAT(state_of(client, "t", {9}), Each(2.25));
}

TEST(Table, AdmitsAKeyAtItsCount) {
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("t", 1, {.lr = 1, .init_range = 0, .admit_count = 3});
  push_ones(client, {1, 2});
  push_ones(client, {1, 1});
  EXPECT_THAT(rows_of(client, "t", {1, 2}, true), ElementsAre(0, 0));
  EXPECT_EQ(client.info("t").rows, 0);
  push_ones(client, {1, 2});
  EXPECT_THAT(rows_of(client, "t", {1, 2}), ElementsAre(-1, 0));
  EXPECT_EQ(client.info("t").rows, 1);
}

TEST(Table, AdmitsKeysByANewDrawInEachPush) {
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("t", 1, {.admit_probability = 0.25});
  push_ones(client, keys_below(4000));
  EXPECT_NEAR(client.info("t").rows, 1000, 100);
  push_ones(client, keys_below(4000));
  EXPECT_NEAR(client.info("t").rows, 1750, 100);
}

TEST(Table, ShrinkingDropsRowsThatAreIdleOrRare) {
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("t", 1, kCounter);
  push_ones(client, keys_below(1000));
  EXPECT_EQ(client.shrink("t", {.max_idle = 1}), 0);
  const std::int64_t bytes = client.info("t").bytes;
  for (int i = 0; i < 3; ++i) push_ones(client, {5});
  push_ones(client, {6});
  EXPECT_EQ(client.shrink("t", {.max_idle = 1}), 998);
  EXPECT_LT(client.info("t").bytes, bytes / 10);
  EXPECT_EQ(client.shrink("t", {.min_count = 2, .decay = 0.5}), 1);
  EXPECT_THAT(rows_of(client, "t", {4, 5, 6}), ElementsAre(0, -4, 0));
}

TEST(Table, TheMemoryLimitRefusesNewRowsAndKeepsTheOld) {
  const Cluster cluster(1, {.memory_limit = 20'000});
  const Client client = cluster.client();
  client.create_table("t", 1, kCounter);
  push_ones(client, {1});
  EXPECT_THAT(error_of([&] { push_ones(client, keys_below(2000)); }),
              HasSubstr("the memory limit is 19.5 KiB"));
  EXPECT_THAT(error_of([&] { rows_of(client, "t", keys_below(2000), true); }),
              HasSubstr("table 't' needs"));
  push_ones(client, {1});
  EXPECT_THAT(rows_of(client, "t", {1}), ElementsAre(-2));
  EXPECT_EQ(client.info("t").rows, 1);
  EXPECT_THAT(error_of([] { Budget().require(1ULL << 60, "t"); }), HasSubstr("of memory is free"));
}

TEST(Table, RefusesBadRequestsAndChangesNothing) {
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("users", 2, kCounter);
  const KeyList keys = keys_below(20);
  const auto push = [&](const char* table, const KeyList& named, const Floats& values) {
    return error_of([&] { client.push(table, named, values); });
  };
  Floats spoilt(40, 1);
  spoilt[3] = NAN;
  EXPECT_THAT(push("users", keys, spoilt), HasSubstr("not finite"));
  EXPECT_THAT(push("users", {1, 1}, Floats(4, 3e38F)), HasSubstr("not finite"));
  EXPECT_THAT(push("users", keys, Floats(60)), HasSubstr("20 keys take 40, not 60"));
  EXPECT_THAT(push("user", keys, Floats(40)), HasSubstr("no table 'user'. Did you mean 'users'?"));
  EXPECT_THAT(error_of([&] { client.create_table("users", 3); }),
              HasSubstr("is of dim 2 with sgd, but the one asked for is of dim 3"));
  EXPECT_THAT(error_of([&] { client.create_table("x", 3, {"lamb"}); }), HasSubstr("not 'lamb'"));
  EXPECT_THAT(error_of([&] { client.create_table("x", 0); }), HasSubstr("dim must be"));
  EXPECT_THAT(error_of([&] { client.set_lr("users", NAN); }), HasSubstr("lr must be"));
  EXPECT_EQ(client.info("users").rows, 0);
  EXPECT_EQ(client.info("users").steps, 0);
}

TEST(Table, ADenseOneIsSplitOverTheServers) {
  const Cluster cluster(3);
  const Client client = cluster.client();
  Floats values(10'001);
  std::iota(values.begin(), values.end(), 0.0F);
  client.create_dense("d", values);
  client.create_dense("d", Floats(values.size()));
  client.set_lr("d", 1);
  client.push("d", {}, Floats(values.size(), -1));
  Floats pulled(values.size());
  client.pull_dense("d", pulled);
  std::iota(values.begin(), values.end(), 1.0F);
  EXPECT_EQ(pulled, values);
  for (const auto& server : cluster.servers)
    EXPECT_GT(server->service().registry().status().rows, 5);
}

TEST(Table, LargeBatchesGiveTheSameBitsOnAnyNumberOfThreads) {
  constexpr int kDim = 67;
  const auto train = [](int threads) {
    const Cluster cluster(1, {.threads = threads});
    cluster.train(2, [](const Client& client, int rank) {
      client.create_table("t", kDim, {.optimizer = "rowwise_adagrad", .weight_decay = 0.1});
      const KeyList keys = keys_below(8000 + rank * 1000);
      for (int step = 0; step < 2; ++step) client.push("t", keys, rows_of(client, "t", keys, true));
    });
    return rows_of(cluster.client(), "t", keys_below(9000));
  };
  EXPECT_TRUE(train(1) == train(5));
}

TEST(Table, ALargePullOfOldAndNewKeysReturnsEachKeysOwnRow) {
  for (const bool create : {false, true}) {
    const Cluster cluster(1, {.threads = 3});
    const Client client = cluster.client();
    client.create_table("t", 1, {.init_range = 1});
    const KeyList keys = keys_below(30'000);
    Floats expected = rows_of(client, "t", keys);
    KeyList old;
    Floats assigned;
    for (Key key = 0; key < std::ssize(keys); key += 3) {
      old.push_back(key);
      assigned.push_back(expected[key] = static_cast<float>(key + 2));
    }
    client.assign("t", old, assigned);
    EXPECT_TRUE(rows_of(client, "t", keys, create) == expected);
    EXPECT_EQ(client.info("t").rows, std::ssize(create ? keys : old));
  }
}

TEST(Table, APushAndThePullsOfSeveralTablesShareARoundTrip) {
  const Cluster cluster(2);
  const Client client = cluster.client();
  client.create_table("a", 1, kCounter);
  client.create_table("b", 2, kCounter);
  client.create_dense("dense", Floats{5, 6}, kCounter);
  const KeyList keys{3, 4, 3};
  const KeyList others{4, 9};
  const Floats values{1, 2, 3, 4, 5, 6};
  std::array<Floats, 4> out{Floats(3), Floats(6), Floats(2), Floats(2)};
  const std::vector<Client::Gradient> gradients{{"a", keys, std::span(values).first(3)},
                                                {"b", keys, values}};
  const std::vector<Client::Lookup> next{{"a", keys, out[0]},
                                         {"b", keys, out[1]},
                                         {"a", others, out[2], false},
                                         {"dense", {}, out[3]}};
  for (int step = 0; step < 2; ++step) client.push(gradients, next);
  EXPECT_THAT(out, ElementsAre(Floats{-8, -4, -8}, Floats{-12, -16, -6, -8, -12, -16},
                               Floats{-4, 0}, Floats{5, 6}));
  EXPECT_EQ(client.info("a").rows, 2);
}

TEST(Table, APushFindsItsRowsAfterAShrinkHasMovedThem) {
  const Cluster cluster(1);
  const Client client = cluster.client();
  client.create_table("t", 1, kCounter);
  rows_of(client, "t", keys_below(100), true);
  push_ones(client, {100, 101});
  rows_of(client, "t", {5, 100, 101}, true);
  EXPECT_EQ(cluster.client().shrink("t", {.min_count = 1}), 100);
  push_ones(client, {5, 100, 101});
  EXPECT_THAT(rows_of(client, "t", {5, 100, 101}), ElementsAre(-1, -2, -2));
}

TEST(Table, LosesNoUpdateAmongClientsThatGrowShrinkAndSaveIt) {
  const Cluster cluster(2, {.threads = 4});
  const Folder folder;
  cluster.client().create_table("t", 1, kCounter);
  const auto work = [&](int number) {
    const Client client = cluster.client();
    for (int step = 0; step < 40; ++step) {
      KeyList keys = keys_below(200);
      for (std::size_t i = 100; i < keys.size(); ++i) keys[i] += Key{1000} * (step * 4 + number);
      rows_of(client, "t", keys, true);
      push_ones(client, keys);
      if (number == 0 && step % 10 == 0) client.save(folder.path, step);
      if (number == 1 && step % 10 == 0) std::ignore = client.shrink("t", {});
    }
  };
  std::array<std::future<void>, 4> all;
  for (int i = 0; i < 4; ++i) all.at(i) = std::async(std::launch::async, work, i);
  for (auto& one : all) one.get();
  EXPECT_THAT(rows_of(cluster.client(), "t", keys_below(100)), Each(-160));
  EXPECT_EQ(cluster.client().info("t").rows, 100 + 160 * 100);
}

}  // namespace
}  // namespace convoy::ps
