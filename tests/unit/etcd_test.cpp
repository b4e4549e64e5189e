// What etcd's client does beyond the suite that all stores pass.

#include "etcd_process.h"
#include "loop_support.h"
#include "store/etcd_gateway.h"

namespace convoy::store {
namespace {

/// The watcher has a loop of its own, so it is away for as long as the test does not run that.
class EtcdWatcher : public testing::Test {
 protected:
  void SetUp() override {
    put("job/a");
    watch_ = reader_->watch("job/", [this](const Update& update) {
      if (update.is_snapshot) seen_.emplace_back("snapshot");
      for (const auto& change : update.changes) seen_.push_back(change.key);
    });
    catch_up_to("job/a");
    put("job/b");
    catch_up_to("job/b");
    seen_.clear();
  }

  void persist(const std::function<void(Store::Done)>& request) {
    for (Outcome outcome; outcome.kind != Outcome::Kind::kDone;) {
      bool answered = false;
      request([&](Outcome answer) {
        outcome = answer;
        answered = true;
      });
      run_until(writer_loop_, [&] { return answered; });
      revision_ = outcome.value;
    }
  }
  void put(const std::string& key) {
    persist([&](const auto& done) { writer_->commit({.puts = {{key, ""}}}, done); });
  }
  void catch_up_to(const std::string& key) {
    run_until(reader_loop_, [&] { return !seen_.empty() && seen_.back() == key; });
  }

  EtcdProcess etcd_;
  net::PortReservation unused_{1, {}};
  // The first endpoint is dead from the start.
  EtcdOptions options_{.endpoints = {{"127.0.0.1", unused_.ports()[0]}, etcd_.endpoint()}};
  net::Loop reader_loop_;
  net::Loop writer_loop_;
  std::unique_ptr<Store> reader_ = open_etcd(reader_loop_, options_);
  std::unique_ptr<Store> writer_ = open_etcd(writer_loop_, options_);
  Store::Watch watch_;
  std::vector<std::string> seen_;
  Revision revision_ = 0;
};

TEST_F(EtcdWatcher, ResumesAfterADisconnectWithEachChangeOnce) {
  etcd_.kill();
  etcd_.start();
  put("job/c");
  put("job/d");
  catch_up_to("job/d");
  EXPECT_THAT(seen_, ElementsAre("job/c", "job/d"));
}

TEST_F(EtcdWatcher, ReadsAfreshWhereItsHistoryWasCompacted) {
  etcd_.kill();
  etcd_.start();
  put("job/c");
  put("job/d");
  EtcdGateway gateway(writer_loop_, options_, [](const Trouble&) {}, [] {});
  persist([&](const auto& done) {
    gateway.call("/v3/kv/compaction", {{"revision", concat(revision_)}},
                 [done](auto& answer) { done({answer.kind}); });
  });
  catch_up_to("job/d");
  EXPECT_THAT(seen_, ElementsAre("snapshot", "job/a", "job/b", "job/c", "job/d"));
}

TEST_F(EtcdWatcher, ReadsAfreshFromAnEtcdThatHasLostItsData) {
  etcd_.kill();
  etcd_.wipe();
  etcd_.start();
  put("job/z");
  catch_up_to("job/z");
  EXPECT_THAT(seen_, ElementsAre("snapshot", "job/z"));
}

}  // namespace
}  // namespace convoy::store
