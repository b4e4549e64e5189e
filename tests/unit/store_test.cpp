// What every store must do. Each implementation is one parameter.

#include <map>

#include "base/system.h"
#include "base/text.h"
#include "etcd_process.h"
#include "loop_support.h"
#include "store/etcd_store.h"
#include "store/remote_store.h"
#include "store/server.h"
#include "support.h"

namespace convoy::store {
namespace {

using enum Outcome::Kind;
using Keys = std::map<std::string, std::string>;

class AnyStore : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "etcd") {
      client_ =
          open_etcd(loop_, {.endpoints = {etcd_.emplace().endpoint()}, .request_timeout = 30s});
      // It takes connections before it has elected itself.
      while (grant(2s) == 0) continue;
    }
    if (GetParam() != "remote") return;
    const auto port = server_.listen({"127.0.0.1", 0});
    client_ = std::make_unique<RemoteStore>(loop_, net::Endpoint{"127.0.0.1", port.value()},
                                            "token", 30s);
  }

  Store& store() { return client_ ? *client_ : local_; }

  Outcome ask(const std::function<void(Store::Done)>& request) {
    std::optional<Outcome> answer;
    request([&](Outcome outcome) { answer = outcome; });
    EXPECT_FALSE(answer) << "answered inside the call";
    run_until(loop_, [&] { return answer.has_value(); });
    return *answer;
  }
  Outcome commit(const Transaction& transaction) {
    return ask([&](const auto& done) { store().commit(transaction, done); });
  }
  LeaseId grant(Duration ttl) {
    return ask([&](const auto& done) { store().grant(ttl, done); }).value;
  }
  Outcome::Kind refresh(LeaseId lease) {
    return ask([&](const auto& done) { store().refresh(lease, done); }).kind;
  }

  Store::Watch mirror(const std::string& prefix, std::optional<Keys>& keys) {
    return store().watch(prefix, [this, &keys](const Update& update) {
      if (update.is_snapshot) keys = Keys();
      for (const auto& change : update.changes) {
        keys.value().erase(change.key.substr(root_.size()));
        if (change.value) keys->emplace(change.key.substr(root_.size()), *change.value);
      }
    });
  }
  Keys read() {
    std::optional<Keys> keys;
    const auto watch = mirror(root_, keys);
    run_until(loop_, [&] { return keys.has_value(); });
    return *keys;
  }
  [[nodiscard]] std::string key(const std::string& name) const { return root_ + name; }

  std::string root_ = concat("/test/", random_hex(8), '/');
  std::optional<EtcdProcess> etcd_;
  net::Loop loop_;
  LocalStore local_{loop_};
  Server server_{loop_, local_, {.token = "token"}, nullptr};
  std::unique_ptr<Store> client_;
};
INSTANTIATE_TEST_SUITE_P(Stores, AnyStore, testing::Values("local", "remote", "etcd"),
                         [](const auto& info) { return info.param; });

TEST_P(AnyStore, OfTwoWritesWithOneGuardOnlyTheFirstWins) {
  const Outcome first = commit({.guards = {{key("a"), 0}}, .puts = {{key("a"), "1"}}});
  ASSERT_EQ(first.kind, kDone);
  EXPECT_EQ(commit({.guards = {{key("a"), 0}}, .puts = {{key("a"), "2"}}}),
            (Outcome{kConflict, first.value}));
  EXPECT_GT(commit({.guards = {{key("a"), first.value}}, .puts = {{key("a"), "3"}}}).value,
            first.value);
  EXPECT_EQ(read(), (Keys{{"a", "3"}}));
}

TEST_P(AnyStore, ATransactionIsAppliedWholeOrNotAtAll) {
  commit({.puts = {{key("a"), "1"}, {key("b/1"), "1"}, {key("b/2"), "1"}, {key("bc"), "1"}}});
  Transaction change{.guards = {{key("absent"), 0}, {key("a"), 0}},
                     .puts = {{key("c"), "1"}},
                     .erases = {{key("b/"), true}, {key("b")}}};
  EXPECT_EQ(commit(change), (Outcome{kConflict, 0}));
  EXPECT_EQ(read().size(), 4);
  change.guards.pop_back();
  EXPECT_EQ(commit(change).kind, kDone);
  EXPECT_EQ(read(), (Keys{{"a", "1"}, {"bc", "1"}, {"c", "1"}}));
}

TEST_P(AnyStore, KeysAndValuesAreBytes) {
  const std::string odd("\0\xff \"*\n", 6);
  commit({.puts = {{key(odd), odd}, {key("empty"), ""}}});
  EXPECT_EQ(read(), (Keys{{odd, odd}, {"empty", ""}}));
}

TEST_P(AnyStore, AWatchStartsWithASnapshotAndFollowsOnlyItsPrefix) {
  commit({.puts = {{key("in/old"), "1"}, {key("out"), "1"}}});
  std::optional<Keys> keys;
  const auto watch = mirror(key("in/"), keys);
  run_until(loop_, [&] { return keys == Keys{{"in/old", "1"}}; });
  commit({.puts = {{key("in0"), "2"}}});
  commit({.puts = {{key("in/new"), "2"}}, .erases = {{key("in/old")}}});
  run_until(loop_, [&] { return keys->contains("in/new"); });
  EXPECT_EQ(keys, (Keys{{"in/new", "2"}}));
}

TEST_P(AnyStore, RevokingALeaseErasesItsKeysAndEndsItsUse) {
  const LeaseId lease = grant(60s);
  commit({.puts = {{key("leased"), "1", lease}, {key("freed"), "1", lease}}});
  commit({.puts = {{key("freed"), "2"}}});
  EXPECT_EQ(refresh(lease), kDone);
  EXPECT_EQ(ask([&](const auto& done) { store().revoke(lease, done); }).kind, kDone);
  EXPECT_EQ(read(), (Keys{{"freed", "2"}}));
  EXPECT_EQ(refresh(lease), kNoLease);
  EXPECT_EQ(commit({.puts = {{key("late"), "1", lease}}}).kind, kNoLease);
}

TEST_P(AnyStore, ALeaseThatIsNotRefreshedRunsOut) {
  std::optional<Keys> keys;
  const auto watch = mirror(root_, keys);
  const LeaseId lease = grant(2s);
  commit({.puts = {{key("leased"), "1", lease}, {key("kept"), "1"}}});
  run_until(loop_, [&] { return keys == Keys{{"kept", "1"}}; });
  EXPECT_EQ(refresh(lease), kNoLease);
}

TEST_P(AnyStore, AValueOverTheLimitIsRefusedWithTheReason) {
  std::string reason;
  store().on_trouble([&](const Trouble& trouble) {
    if (trouble.kind == Trouble::Kind::kRejected) reason = trouble.reason;
  });
  EXPECT_EQ(commit({.puts = {{key("big"), std::string(kMaxValueBytes * 7 / 4, 'x')}}}).kind,
            kUnknown);
  run_until(loop_, [&] { return !reason.empty(); });
  EXPECT_TRUE(read().empty());
}

TEST(EmbeddedStore, ALeaseEndsWithItsClientsConnection) {
  net::Loop loop;
  LocalStore local(loop);
  Server server(loop, local, {}, nullptr);
  auto client = std::make_unique<RemoteStore>(
      loop, net::Endpoint{"127.0.0.1", server.listen({"127.0.0.1", 0}).value()}, "", 30s);
  std::vector<bool> present;
  const auto watch = local.watch("node", [&](const Update& update) {
    for (const auto& change : update.changes) present.push_back(change.value.has_value());
  });
  client->grant(24h, [&](Outcome lease) {
    client->commit({.puts = {{"node", "", lease.value}}}, [](Outcome) {});
  });
  run_until(loop, [&] { return present.size() == 1; });
  client.reset();
  run_until(loop, [&] { return present.size() == 2; });
  EXPECT_THAT(present, ElementsAre(true, false));
}

}  // namespace
}  // namespace convoy::store
