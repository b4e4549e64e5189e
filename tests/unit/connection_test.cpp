#include "net/connection.h"

#include "loop_support.h"
#include "net/framing.h"
#include "support.h"

namespace convoy::net {
namespace {

struct Pair {
  Pair(const std::string& client_token, const std::string& server_token)
      : client(Framing::Side::kClient, client_token, 100),
        server(Framing::Side::kServer, server_token, 100) {}

  void shake_hands() {
    for (int round = 0; round < 2; ++round) {
      server.receive(overhear(client.take_output()));
      client.receive(overhear(server.take_output()));
    }
  }
  std::string overhear(const std::string& bytes) {
    traffic += bytes;
    return bytes;
  }
  std::string frame(std::string_view payload) {
    client.send(payload);
    return client.take_output();
  }

  Framing client;
  Framing server;
  std::string traffic;
};

TEST(Framing, CarriesFramesByteByByteAndNeverTheToken) {
  Pair pair("sesame-open", "sesame-open");
  pair.shake_hands();
  ASSERT_TRUE(pair.client.is_open() && pair.server.is_open());
  std::vector<std::string> received;
  std::string bytes = pair.frame("one");
  bytes += pair.frame("");
  for (const char byte : pair.overhear(bytes)) {
    for (auto& payload : pair.server.receive({&byte, 1})) received.push_back(payload);
  }
  EXPECT_THAT(received, ElementsAre("one", ""));
  EXPECT_THAT(pair.traffic, testing::Not(HasSubstr("sesame")));
}

TEST(Framing, BothSidesLearnThatTheTokensDiffer) {
  Pair pair("one", "other");
  EXPECT_THAT(error_of([&] { pair.shake_hands(); }), HasSubstr("the tokens differ"));
  EXPECT_THAT(error_of([&] { pair.client.receive(pair.server.take_output()); }),
              HasSubstr("the tokens differ"));
  EXPECT_FALSE(pair.client.is_open() || pair.server.is_open());
}

TEST(Framing, NeitherSideAcceptsAPeerWithoutAToken) {
  EXPECT_THAT(error_of([] { Pair("", "token").shake_hands(); }), HasSubstr("the peer has none"));
  Pair pair("token", "");
  EXPECT_THAT(error_of([&] { pair.client.receive(pair.server.take_output()); }),
              HasSubstr("the peer has none"));
}

TEST(Framing, RefusesReplayedReflectedAndChangedFrames) {
  for (int attack = 0; attack < 3; ++attack) {
    Pair pair("token", "token");
    pair.shake_hands();
    std::string frame = pair.frame("pay");
    if (attack == 0) pair.server.receive(frame);
    if (attack == 2) frame[5] = 'o';
    EXPECT_THAT(error_of([&] { (attack == 1 ? pair.client : pair.server).receive(frame); }),
                HasSubstr("was changed"));
  }
}

TEST(Framing, RefusesAnOversizedFrameByItsLengthAloneAndGarbageByItsFirstByte) {
  Pair pair("", "");
  pair.shake_hands();
  EXPECT_THAT(error_of([&] { pair.server.receive(std::string("\0\0\0\x65", 4)); }),
              HasSubstr("101 bytes is over the limit of 100"));
  EXPECT_THAT(error_of([] { Pair("", "").server.receive("G"); }), HasSubstr("does not speak"));
}

TEST(Connection, ASilentClientIsDropped) {
  Loop loop;
  std::unique_ptr<Connection> accepted;
  std::optional<Closure> at_server;
  std::optional<Closure> at_client;
  const auto listener =
      Listener::open(loop, {"127.0.0.1", 0}, {.silence_timeout = 20ms}, [&](auto connection) {
        accepted = std::move(connection);
        accepted->start({.on_close = [&](const Closure& closure) { at_server = closure; }});
      });
  Connection client(loop, {"127.0.0.1", listener->port()}, {});
  client.start({.on_close = [&](const Closure& closure) { at_client = closure; }});
  run_until(loop, [&] { return at_server && at_client; });
  EXPECT_EQ(at_server->reason, "no answer within 0.02 s");
  EXPECT_EQ(at_client->kind, Closure::Kind::kEnded);
}

}  // namespace
}  // namespace convoy::net
