#include <poll.h>
#include <sys/socket.h>

#include <cmath>
#include <list>

#include "ps/cluster.h"
#include "ps/server_connections.h"

namespace convoy::ps {
namespace {

/// Passes one connection at a time on to a server, and spoils a transfer on request.
class Relay {
 public:
  enum class Fault : std::uint8_t { kNone, kLoseReply, kLoseRequest, kFlipRequest };

  explicit Relay(int target) : target(target), thread_([this] { run(); }) {}
  ~Relay() {
    is_over_ = true;
    thread_.join();
  }
  [[nodiscard]] std::string address() const {
    return concat("127.0.0.1:", net::port_of(listener_.get()));
  }

  std::atomic<int> target;
  std::atomic<Fault> next = Fault::kNone;
  std::atomic<int> connections = 0;

 private:
  void run() {
    while (!is_over_) {
      net::wait_for_socket(listener_.get(), POLLIN, Clock::now());
      const Fd client = net::accept_tcp(listener_.get());
      if (!client) continue;
      ++connections;
      const Fd server = net::connect_tcp({"127.0.0.1", target}, Clock::now() + 1min);
      std::array<pollfd, 2> ends{{{client.get(), POLLIN}, {server.get(), POLLIN}}};
      while (!is_over_ && ::poll(ends.data(), 2, 50) >= 0 && pass(ends[0], ends[1], true) &&
             pass(ends[1], ends[0], false)) {
      }
    }
  }

  bool pass(const pollfd& from, const pollfd& to, bool is_request) {
    if (from.revents == 0) return true;
    std::array<char, 4096> bytes{};
    const ssize_t size = ::recv(from.fd, bytes.data(), bytes.size(), 0);
    const auto strikes = [&](Fault fault) {
      return next.compare_exchange_strong(fault, Fault::kNone);
    };
    if (size <= 0 || strikes(is_request ? Fault::kLoseRequest : Fault::kLoseReply)) return false;
    if (is_request && strikes(Fault::kFlipRequest)) bytes.at(size - 20) ^= 1;
    return ::send(to.fd, bytes.data(), size, MSG_NOSIGNAL) == size;
  }

  Fd listener_ = net::listen_tcp({"127.0.0.1", 0});
  std::atomic<bool> is_over_ = false;
  std::thread thread_;
};

TEST(Wire, APushThatIsRetriedAppliesOnce) {
  const Cluster cluster(1);
  Relay relay(cluster.servers[0]->port());
  const Client client({{relay.address()}, "secret", 2min, 1, 0});
  client.create_table("t", 1, kCounter);
  for (const Relay::Fault fault : {Relay::Fault::kLoseReply, Relay::Fault::kLoseRequest}) {
    relay.next = fault;
    push_ones(client, {1});
  }
  EXPECT_EQ(relay.connections, 3);
  EXPECT_THAT(rows_of(client, "t", {1}), ElementsAre(-2));
  EXPECT_EQ(client.info("t").steps, 2);
}

TEST(Wire, AFrameThatWasChangedIsRefused) {
  const Cluster cluster(1);
  Relay relay(cluster.servers[0]->port());
  const Client client({{relay.address()}, "secret"});
  client.create_table("t", 1, kCounter);
  relay.next = Relay::Fault::kFlipRequest;
  EXPECT_THAT(error_of([&] { push_ones(client, {1}); }), HasSubstr("changed on its way"));
  EXPECT_EQ(client.info("t").steps, 0);
}

TEST(Wire, AServerThatHasRestartedIsNotTakenForTheOldOne) {
  const Cluster cluster(2);
  Relay relay(cluster.servers[0]->port());
  const Client client({{relay.address()}, "secret"});
  client.create_table("t", 1);
  relay.target = cluster.servers[1]->port();
  relay.next = Relay::Fault::kLoseRequest;
  EXPECT_THAT(error_of([&] { push_ones(client, {1}); }),
              HasSubstr("lost a peer: server 0 at " + relay.address() + ": it has been restarted"));
}

TEST(Wire, ClientsNeedTheTokenAndTheSameList) {
  const Cluster cluster(2);
  const auto refusal = [](const ClientOptions& options) {
    return error_of([&] { const Client client(options); });
  };
  EXPECT_THAT(refusal({cluster.addresses, "wrong"}), HasSubstr("the tokens differ"));
  EXPECT_THAT(refusal({cluster.addresses, ""}), HasSubstr("has a token"));
  const Client first = cluster.client();
  EXPECT_THAT(refusal({{cluster.addresses[1], cluster.addresses[0]}, "secret"}),
              HasSubstr("this is server 1 of 2 to earlier clients"));
}

TEST(Wire, TheServerChecksWhatAClientShouldHave) {
  const Cluster cluster(1);
  const Client client = cluster.client();
  for (const char* table : {"a", "b"}) client.create_table(table, 2, kCounter);
  ServerConnections links({cluster.addresses, "secret"});
  const auto push = [&](const char* second, const Floats& values) {
    return error_of([&] {
      links.ask_all(Op::kPush, [&](Writer out) {
        out.integer(Change::kGradient).integer(Pace::kNobody).integer(0).real(1).real(1);
        out.text("a").integer(0).array<Key>(KeyList{1}).array<float>(Floats{1, 1});
        out.text(second).integer(0).array<Key>(KeyList{1}).array<float>(values);
      });
    });
  };
  EXPECT_THAT(push("b", {1, INFINITY}), HasSubstr("not finite"));
  EXPECT_THAT(push("b", {1, 1, 1}), HasSubstr("has 2 floats in a row"));
  EXPECT_THAT(push("c", {1, 1}), HasSubstr("no table 'c'"));
  EXPECT_THAT(push("a", {1, 1}), HasSubstr("malformed"));
  EXPECT_THAT(error_of([&] { links.ask_all(Op::kPull); }), HasSubstr("cut short"));
  EXPECT_THAT(error_of([&] { links.ask_all(static_cast<Op>(99)); }), HasSubstr("malformed"));
  EXPECT_EQ(client.info("a").rows, 0);
}

TEST(Wire, TwoThreadsServeManyTrainersThatWaitForEachOther) {
  constexpr int kTrainers = 100;
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const Cluster cluster(1, {.threads = 2});
  cluster.client().create_table("t", 1, kCounter);
  const auto before = threads();
  std::list<ServerConnections> trainers;
  for (int rank = 0; rank < kTrainers; ++rank) {
    ServerConnections& links =
        trainers.emplace_back(ClientOptions{cluster.addresses, "secret", 2min, kTrainers, rank});
    links.begin();
    Writer out = links.request(0, Op::kPush).integer(Change::kGradient).integer(Pace::kRound);
    out.integer(0).real(1).real(1).text("t").integer(0).array<Key>(KeyList{1});
    out.array<float>(Floats{2.0F * rank});
    links.send();
  }
  EXPECT_LE(threads(), before + 1);
  for (ServerConnections& links : trainers) links.exchange();
  EXPECT_THAT(rows_of(cluster.client(), "t", {1}), ElementsAre(1 - kTrainers));
}

TEST(Wire, AFrameOverTheLimitIsRefusedByItsLength) {
  const Server server({"127.0.0.1", 0}, "");
  const TimePoint deadline = Clock::now() + 2min;
  const Fd socket = net::connect_tcp({"127.0.0.1", server.port()}, deadline);
  net::Stream stream(socket.get(), net::Framing::Side::kClient, "", deadline);
  write_all(socket.get(), std::string(8, '\x7f'));
  net::Frame reply;
  stream.receive(reply, kMaxFrameBytes, deadline);
  EXPECT_THAT(error_of([&] { read_reply(reply, "server"); }), HasSubstr("over the limit"));
}

}  // namespace
}  // namespace convoy::ps
