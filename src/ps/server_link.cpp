#include "ps/server_link.h"

#include <thread>

#include "base/interrupt.h"

namespace convoy::ps {
namespace {

constexpr Duration kOneTry = 30s;
constexpr Duration kLongestPause = 20ms;

}  // namespace

ServerLink::ServerLink(const ClientOptions& options, std::int64_t client, std::size_t server)
    : options_(&options),
      client_(client),
      server_(server),
      endpoint_(net::parse_endpoint(options.servers[server])),
      name_(concat("server ", server, " at ", options.servers[server])) {}

void ServerLink::drop() {
  stream_.reset();
  socket_.reset();
}

void ServerLink::fail_lost(const std::string& why) const {
  fail(ErrorKind::kPeerLost, "lost a peer: ", name_, ": ", why,
       ". Its rows can come back only from a save");
}

template <typename Action>
void ServerLink::transfer(const Action& action) {
  try {
    action();
  } catch (const net::Broken&) {
    drop();
    throw;
  } catch (const Error& error) {
    drop();
    fail(error.kind(), name_, ": ", error.what());
  } catch (...) {
    drop();
    throw;
  }
}

void ServerLink::send(std::string_view request, TimePoint deadline) {
  transfer([&] { stream_->send(request, deadline); });
}

void ServerLink::receive(net::Frame& reply, TimePoint deadline) {
  transfer([&] { stream_->receive(reply, kMaxFrameBytes, deadline); });
}

std::string ServerLink::handshake(const Greeting& greeting, TimePoint deadline) {
  std::string incarnation;
  net::Frame frame;
  Writer out = Writer(frame).integer(Op::kHello).integer(0).integer(kProtocolVersion);
  out.integer(client_).integer(server_).integer(options_->servers.size());
  out.integer(options_->rank).integer(options_->trainers).integer(options_->timeout.count());
  out.integer(greeting.keeps_log).integer(greeting.is_replay).integer(greeting.is_replacement);
  transfer([&] {
    socket_ = net::connect_tcp(endpoint_, deadline);
    stream_ = std::make_unique<net::Stream>(socket_.get(), net::Framing::Side::kClient,
                                            *options_->token, deadline);
    stream_->send(frame.view(), deadline);
    stream_->receive(frame, kMaxFrameBytes, deadline);
    incarnation = read_reply(frame, "its answer").text();
  });
  return incarnation;
}

std::string ServerLink::open(const Greeting& greeting, Duration patience, bool expects_listener) {
  const TimePoint deadline = Clock::now() + patience;
  for (Duration pause = 1ms;; pause = std::min<Duration>(2 * pause, kLongestPause)) {
    try {
      return handshake(greeting, Clock::now() + std::clamp<Duration>(patience, 1s, kOneTry));
    } catch (const net::Broken& error) {
      if ((error.was_refused && expects_listener) || Clock::now() >= deadline) throw;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTimeout) throw;
      if (Clock::now() >= deadline) throw net::Broken("no answer in time");
    }
    check_interrupt();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace convoy::ps
