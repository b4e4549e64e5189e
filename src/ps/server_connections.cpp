#include "ps/server_connections.h"

#include "base/checksum.h"
#include "base/system.h"
#include "ps/role.h"

namespace convoy::ps {
namespace {

constexpr Duration kGoodbyeTimeout = 30s;
constexpr Duration kReconnectTimeout = 60s;
constexpr int kMaxResends = 5;

/// Whether a server's replacement needs such a request again.
bool is_logged(Op op) {
  constexpr std::array kLogged{Op::kDeclare, Op::kPull,  Op::kPush,    Op::kShrink,    Op::kBarrier,
                               Op::kStage,   Op::kAdopt, Op::kResumes, Op::kBeginEpoch};
  return std::ranges::count(kLogged, op) > 0;
}

/// That of a pull says whether it has created rows. That of a push or a barrier counts the changes
/// by clients without a log.
std::int64_t last_field_of(const net::Frame& reply) {
  return reinterpret_cast<const std::int64_t*>(reply.data() + reply.size())[-1];
}

}  // namespace

ServerConnections::ServerConnections(ClientOptions options, const RecoveryOptions& recovery)
    : options_(std::move(options)), greeting_{.keeps_log = recovery.replay_limit > 0} {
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
  const auto id = static_cast<std::int64_t>(checksum_of(random_hex(32)));
  links_.reserve(count);
  for (std::int64_t server = 0; server < count; ++server)
    links_.push_back({ServerLink(options_, id, server)});

  std::vector<std::string> incarnations;
  for (Connection& own : links_) {
    try {
      own.incarnation = own.link.open({greeting_.keeps_log, false, recovery.is_replacement},
                                      options_.timeout, false);
    } catch (const net::Broken& error) {
      fail(ErrorKind::kTimeout, "could not reach ", own.link.name(), " within ",
           seconds_text(options_.timeout), ": ", error.what());
    }
    incarnations.push_back(own.incarnation);
  }
  if (!keeps_log()) return;
  replayer_ = std::make_shared<Replayer>(options_, id, recovery.replay_limit, incarnations);
  if (recovery.is_replacement) {
    replayer_->use_log(
        [](RequestLog& log) { log.invalidate("this trainer was replaced since the last save"); });
  }
}

ServerConnections::~ServerConnections() {
  if (!is_owner()) abandon();
}

void ServerConnections::reconnect(std::size_t server) {
  Connection& own = links_[server];
  own.has_reconnected = true;
  if (replayer_) {
    const std::string restored = replayer_->await(server);
    if (std::exchange(own.incarnation, restored) != restored) own.unlogged_changes = 0;
  }
  std::string incarnation;
  try {
    incarnation =
        own.link.open(greeting_, std::min<Duration>(kReconnectTimeout, options_.timeout), true);
  } catch (const net::Broken& error) {
    if (replayer_) throw;
    own.link.fail_lost(error.what());
  }
  if (incarnation == own.incarnation) return;
  own.link.drop();
  if (replayer_) throw net::Broken("it has been restarted");
  own.link.fail_lost("it has been restarted");
}

void ServerConnections::begin() {
  if (!is_owner()) fail_invalid("a forked process cannot use its parent's parameter client");
  if (is_closed_) fail_invalid("the parameter client is closed");
  sequence_ += 2;
  for (Connection& own : links_) {
    // A late reply would be mistaken for the reply to the next request.
    if (own.answered < own.sent) own.link.drop();
    own.written = own.logged = own.sent = own.answered = 0;
    own.breaks = 0;
    own.has_reconnected = false;
  }
}

Writer ServerConnections::request(std::size_t server, Op op) {
  Connection& own = links_[server];
  Request& added = own.requests.at(own.written);
  added.op = op;
  added.sequence = sequence_ - 1 + static_cast<std::int64_t>(own.written++);
  added.frame.resize(0);
  return Writer(added.frame).integer(op).integer(added.sequence);
}

Writer ServerConnections::more(std::size_t server) {
  return Writer(links_[server].requests.at(links_[server].written - 1).frame);
}

void ServerConnections::advance(std::size_t server, bool reads, Duration patience) {
  Connection& own = links_[server];
  while ((reads ? own.answered : own.sent) < own.written) {
    try {
      if (!own.link.is_open()) reconnect(server);
      for (; own.sent < own.written; ++own.sent)
        own.link.send(own.requests.at(own.sent).frame.view(), Clock::now() + patience);
      for (; reads && own.answered < own.sent; ++own.answered)
        own.link.receive(own.requests.at(own.answered).reply, Clock::now() + patience);
    } catch (const net::Broken& error) {
      own.sent = own.answered;
      if (++own.breaks > kMaxResends) own.link.fail_lost(error.what());
    }
  }
}

void ServerConnections::advance_all(bool reads, Duration patience) {
  for (std::size_t server = 0; replayer_ && server < size(); ++server) {
    for (Connection& own = links_[server]; own.logged < own.written; ++own.logged) {
      const Request& request = own.requests.at(own.logged);
      if (!is_logged(request.op)) continue;
      replayer_->use_log(
          [&](RequestLog& log) { log.add(server, request.sequence, request.frame.view()); });
    }
  }
  for (std::size_t server = 0; server < size(); ++server) advance(server, reads, patience);
}

void ServerConnections::send() { advance_all(false, options_.timeout + kTimeoutMargin); }

void ServerConnections::exchange(std::optional<Duration> patience) {
  send();
  advance_all(true, std::max<Duration>(patience.value_or(0s), options_.timeout) + kTimeoutMargin);
  if (replayer_) log_replies();
  for (const Connection& own : links_) {
    for (std::size_t i = 0; i < own.written; ++i)
      read_reply(own.requests.at(i).reply, own.link.name());
  }
}

void ServerConnections::log_replies() {
  replayer_->use_log([&](RequestLog& log) {
    for (std::size_t server = 0; server < size(); ++server) {
      for (const Request& request :
           std::span(links_[server].requests).first(links_[server].written)) {
        const std::int64_t outcome = Reader(request.reply).integer();
        const bool has_succeeded = outcome == kSucceeded;
        // A pull that fails may have created rows in its earlier tables, so it stays in the log.
        if (request.op == Op::kPull && !has_succeeded) continue;
        if (request.op == Op::kPush && outcome == outcome_of(ErrorKind::kTimeout))
          log.invalidate("a push has timed out since the last save, and may have been applied");
        const std::int64_t field = has_succeeded ? last_field_of(request.reply) : 0;
        // A pull that has run twice does not say that its first run has created rows.
        const bool has_only_read =
            request.op == Op::kPull && field == 0 && !links_[server].has_reconnected;
        log.note_reply(server, request.sequence, has_succeeded && !has_only_read);
        const bool has_count =
            has_succeeded && (request.op == Op::kPush || request.op == Op::kBarrier);
        if (!has_count || std::exchange(links_[server].unlogged_changes, field) == field) continue;
        log.invalidate("a client that is no trainer has changed tables since the last save");
        ++invalidations_;
      }
    }
  });
}

Reader ServerConnections::first_reply(std::size_t server) const {
  return read_reply(links_[server].requests[0].reply, links_[server].link.name());
}

Reader ServerConnections::reply(std::size_t server) const {
  const Connection& own = links_[server];
  return read_reply(own.requests.at(own.written - 1).reply, own.link.name());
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

void ServerConnections::mark_save(const std::string& stamp) {
  if (replayer_) replayer_->use_log([&](RequestLog& log) { log.mark(stamp, sequence_); });
}

std::function<void()> ServerConnections::on_stored(const std::string& directory,
                                                   const std::string& stamp) const {
  return [directory, stamp, weak = std::weak_ptr(replayer_)] {
    if (const auto replayer = weak.lock()) replayer->note_stored(directory, stamp);
  };
}

void ServerConnections::abandon() {
  is_closed_ = true;
  for (Connection& own : links_) own.link.abandon();
  if (replayer_ && !is_owner()) {
    replayer_->abandon();
    // A forked child has the object, but not its threads.
    [[maybe_unused]] const auto* leaked = new std::shared_ptr(std::move(replayer_));
  }
  replayer_.reset();
}

void ServerConnections::close() {
  if (is_closed_ || !is_owner()) return;
  begin();
  is_closed_ = true;
  replayer_.reset();
  const TimePoint deadline = Clock::now() + kGoodbyeTimeout;
  for (std::size_t server = 0; server < size(); ++server) {
    Connection& own = links_[server];
    request(server, Op::kGoodbye);
    try {
      if (!own.link.is_open()) own.link.open(greeting_, 0s, true);
      own.link.send(own.requests[0].frame.view(), deadline);
      own.link.receive(own.requests[0].reply, deadline);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it will count this trainer as lost.
    }
    own.link.drop();
  }
}

}  // namespace convoy::ps
