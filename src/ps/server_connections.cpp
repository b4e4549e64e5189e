#include "ps/server_connections.h"

#include <thread>

#include "base/checksum.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "ps/role.h"

namespace convoy::ps {
namespace {

constexpr Duration kOneTry = 30s;
constexpr Duration kReconnectTimeout = 60s;
/// A server's own timeout error, which says for whom it waited, should come first.
constexpr Duration kMargin = 30s;
constexpr int kMaxResends = 5;

[[noreturn]] void fail_lost(const std::string& name, const std::string& why) {
  fail(ErrorKind::kPeerLost, "lost a peer: ", name, ": ", why,
       ". Its rows can come back only from a save");
}

}  // namespace

ServerConnections::ServerConnections(ClientOptions options)
    : options_(std::move(options)), id_(static_cast<std::int64_t>(checksum_of(random_hex(32)))) {
  const auto count = std::ssize(options_.servers);
  if (count < 1 || count > kMaxServers)
    fail_invalid("a client needs from 1 to ", kMaxServers, " servers, not ", count);
  if (options_.trainers < 0 || options_.trainers > kMaxTrainers || options_.rank < 0 ||
      options_.rank >= std::max(options_.trainers, 1)) {
    fail_invalid("there is no rank ", options_.rank, " among ", options_.trainers,
                 " trainers, of which there can be ", kMaxTrainers);
  }
  if (options_.timeout <= 0ms) fail_invalid("the timeout must be above 0");
  options_.timeout = std::min<std::chrono::milliseconds>(options_.timeout, 24h * 3650);
  if (!options_.token) options_.token = token_in(current_environment());
  links_.resize(count);
  for (std::size_t server = 0; server < size(); ++server) {
    links_[server].endpoint = net::parse_endpoint(options_.servers[server]);
    links_[server].name = concat("server ", server, " at ", options_.servers[server]);
  }
  for (ServerConnection& link : links_) connect(link, options_.timeout);
}

void ServerConnections::handshake(ServerConnection& link, TimePoint deadline) {
  link.socket = net::connect_tcp(link.endpoint, deadline);
  try {
    link.stream = std::make_unique<net::Stream>(link.socket.get(), net::Framing::Side::kClient,
                                                *options_.token, deadline);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kPeerLost || error.kind() == ErrorKind::kTimeout) throw;
    fail(error.kind(), link.name, ": ", error.what());
  }
  net::Frame frame;
  Writer out = Writer(frame).integer(Op::kHello).integer(0).integer(kProtocolVersion).integer(id_);
  out.integer(&link - links_.data()).integer(size());
  out.integer(options_.rank).integer(options_.trainers).integer(options_.timeout.count());
  link.stream->send(frame.view(), deadline);
  link.stream->receive(frame, kMaxFrameBytes, deadline);
  const std::string incarnation = read_reply(frame, link.name).text();
  if (link.incarnation.empty()) link.incarnation = incarnation;
  if (incarnation != link.incarnation) fail_lost(link.name, "it has been restarted");
}

void ServerConnections::connect(ServerConnection& link, Duration patience) {
  const TimePoint deadline = Clock::now() + patience;
  for (Duration pause = 1ms;; pause = std::min<Duration>(2 * pause, 100ms)) {
    std::string why;
    bool was_refused = false;
    try {
      return handshake(link, Clock::now() + std::clamp<Duration>(patience, 1s, kOneTry));
    } catch (const net::Broken& error) {
      why = error.what();
      was_refused = error.was_refused;
    } catch (const Error& error) {
      link.drop();
      if (error.kind() != ErrorKind::kTimeout) throw;
      why = error.what();
    }
    link.drop();
    const bool is_late = Clock::now() >= deadline;
    if (!link.incarnation.empty() && (was_refused || is_late)) fail_lost(link.name, why);
    if (is_late) {
      fail(ErrorKind::kTimeout, "could not reach ", link.name, " within ", seconds_text(patience),
           ": ", why);
    }
    check_interrupt();
    std::this_thread::sleep_for(pause);
  }
}

void ServerConnections::begin() {
  if (!is_owner()) fail_invalid("a forked process cannot use its parent's parameter client");
  if (is_closed_) fail_invalid("the parameter client is closed");
  ++sequence_;
  for (ServerConnection& link : links_) link.request.resize(0);
}

Writer ServerConnections::request(std::size_t server, Op op) {
  return more(server).integer(op).integer(sequence_);
}

void ServerConnections::send(ServerConnection& link, Duration patience) {
  while (true) {
    if (!link.stream) connect(link, std::min<Duration>(kReconnectTimeout, options_.timeout));
    if (survives(link, [&] { link.stream->send(link.request.view(), Clock::now() + patience); }))
      return;
  }
}

template <typename Action>
bool ServerConnections::survives(ServerConnection& link, const Action& action) {
  try {
    action();
    return true;
  } catch (const net::Broken& error) {
    link.drop();
    if (++link.breaks > kMaxResends) fail_lost(link.name, error.what());
    return false;
  } catch (const Error& error) {
    fail(error.kind(), link.name, ": ", error.what());
  }
}

void ServerConnections::exchange(std::optional<Duration> patience) {
  const Duration limit = std::max<Duration>(patience.value_or(0s), options_.timeout) + kMargin;
  try {
    for (ServerConnection& link : links_) {
      link.breaks = 0;
      if (link.request.size() > 0) send(link, limit);
    }
    for (ServerConnection& link : links_) {
      const auto receive = [&] {
        link.stream->receive(link.reply, kMaxFrameBytes, Clock::now() + limit);
      };
      while (link.request.size() > 0 && !survives(link, receive)) send(link, limit);
    }
  } catch (...) {
    // A late reply would be mistaken for the reply to the next request.
    for (ServerConnection& link : links_) link.drop();
    throw;
  }
  for (const ServerConnection& link : links_) {
    if (link.request.size() > 0) read_reply(link.reply, link.name);
  }
}

Reader ServerConnections::reply(std::size_t server) const {
  return read_reply(links_[server].reply, links_[server].name);
}

std::vector<Reader> ServerConnections::ask_all(Op op, const std::function<void(Writer)>& fill,
                                               std::optional<Duration> patience) {
  begin();
  for (std::size_t server = 0; server < size(); ++server) {
    const Writer out = request(server, op);
    if (fill) fill(out);
  }
  exchange(patience);
  std::vector<Reader> replies;
  replies.reserve(size());
  for (std::size_t server = 0; server < size(); ++server) replies.push_back(reply(server));
  return replies;
}

void ServerConnections::abandon() {
  is_closed_ = true;
  for (ServerConnection& link : links_) link.socket.reset();
}

void ServerConnections::close() {
  if (is_closed_ || !is_owner()) return;
  begin();
  is_closed_ = true;
  const TimePoint deadline = Clock::now() + kOneTry;
  for (std::size_t server = 0; server < size(); ++server) {
    ServerConnection& link = links_[server];
    request(server, Op::kGoodbye);
    try {
      if (!link.stream) handshake(link, std::min(deadline, Clock::now() + 1s));
      link.stream->send(link.request.view(), deadline);
      link.stream->receive(link.reply, kMaxFrameBytes, deadline);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it will count this trainer as lost.
    }
    link.drop();
  }
}

}  // namespace convoy::ps
