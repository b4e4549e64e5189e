// Saves while pushes go on.

#include "ps/cluster.h"
#include "ps/saves.h"

namespace convoy::ps {
namespace {

std::vector<checkpoint::Id> keep_all(std::vector<checkpoint::Id> ids) { return ids; }

/// Changes rows, candidates and optimizer state, and adds new keys.
void train_both(const Client& client, int keys) {
  client.push("wide", keys_below(keys), Floats(std::size_t{8} * keys, 0.5F));
  push_ones(client, keys_below(keys));
}

std::vector<Floats> contents_of(const Client& client) {
  const KeyList keys = keys_below(4000);
  return {rows_of(client, "wide", keys), state_of(client, "wide", keys), rows_of(client, "t", keys),
          Floats{static_cast<float>(client.info("wide").rows),
                 static_cast<float>(client.info("wide").steps)}};
}

TEST(LiveSaves, HaveTheTablesAsTheyStoodWhenTheyBegan) {
  const Folder folder;
  const Cluster cluster(2, {.snapshot_limits = {.file_bytes = 20'000}});
  const Client client = cluster.client();
  client.create_table("wide", 8, {"adam"});
  client.create_table("t", 1, {.lr = 1, .init_range = 0, .admit_count = 4});
  ServerConnections links({cluster.addresses, "secret"});
  Saves saves(links, folder.path);
  for (const int keys : {2000, 300, 100}) {
    train_both(client, keys);
    const std::vector<Floats> expected = contents_of(client);
    const Saves::Begun save = saves.begin(keys, true);
    EXPECT_EQ(save.lineage.parent.has_value(), keys != 2000);
    train_both(client, 200);
    auto storing = std::async(std::launch::async, [&] { saves.store(save, keep_all); });
    while (storing.wait_for(0s) != std::future_status::ready) train_both(client, 400);
    storing.get();

    const Cluster other(3);
    EXPECT_EQ(other.client().load(folder.path), keys);
    EXPECT_EQ(contents_of(other.client()), expected);
    // A key that was pushed once before the first save still needs three more pushes.
    for (int step = 0; step < 3; ++step) push_ones(other.client(), {1999});
    EXPECT_THAT(rows_of(other.client(), "t", {1999}), ElementsAre(-1));
  }
}

TEST(LiveSaves, AtTheirBoundHoldPushesBackAndLoseNone) {
  const Folder folder;
  const Cluster cluster(1, {.snapshot_limits = {.file_bytes = 1000, .queue_bytes = 1000}});
  TableRegistry& registry = cluster.servers[0]->service().registry();
  const Client client = cluster.client();
  client.create_table("t", 1, kCounter);
  push_ones(client, keys_below(1000));
  ServerConnections links({cluster.addresses, "secret"});
  Saves saves(links, folder.path);
  const Saves::Begun save = saves.begin(1, true);
  push_ones(client, keys_below(10));
  EXPECT_EQ(registry.push_delay().time, 0s);
  push_ones(client, keys_below(100));
  EXPECT_TRUE(registry.push_delay().is_full);

  auto held = std::async(std::launch::async, [&] { push_ones(client, keys_below(1000)); });
  // Other connections are served meanwhile, and never see that push before the save has room.
  for (int look = 0; look < 50; ++look)
    EXPECT_THAT(rows_of(cluster.client(), "t", {999}), ElementsAre(-1));
  saves.store(save, keep_all);
  held.get();
  EXPECT_THAT(rows_of(client, "t", {0, 99, 999}), ElementsAre(-4, -3, -2));
  EXPECT_EQ(client.load(folder.path), 1);
  EXPECT_THAT(rows_of(client, "t", keys_below(1000)), Each(-1));
}

}  // namespace
}  // namespace convoy::ps
