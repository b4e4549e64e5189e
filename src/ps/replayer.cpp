#include "ps/replayer.h"

#include <poll.h>
#include <unistd.h>

#include "base/interrupt.h"

namespace convoy::ps {
namespace {

constexpr Greeting kReplayGreeting{.keeps_log = true, .is_replay = true};
constexpr int kMaxBreaksOfAReplay = 10;

}  // namespace

Replayer::Replayer(const ClientOptions& options, std::int64_t client, std::uint64_t limit,
                   const std::vector<std::string>& incarnations)
    : timeout_(options.timeout), log_(incarnations.size(), limit) {
  watches_.reserve(incarnations.size());
  for (std::size_t server = 0; server < incarnations.size(); ++server) {
    ServerLink& link =
        watches_.emplace_back(Watch{{options, client, server}, incarnations[server]}).link;
    try {
      if (link.open(kReplayGreeting, timeout_, true) != incarnations[server])
        link.fail_lost("it has been restarted");
    } catch (const net::Broken& error) {
      link.fail_lost(error.what());
    }
  }
  watcher_ = std::thread([this] { watch_all(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): joining a running thread does not fail.
Replayer::~Replayer() {
  is_stopping_ = true;
  wake();
  watcher_.join();
  for (const Watch& watch : watches_) {
    if (watch.check.valid()) watch.check.wait();
  }
}

void Replayer::abandon() {
  for (Watch& watch : watches_) watch.link.abandon();
}

void Replayer::wake() const { write_all(wakeup_.write.get(), "x"); }

void Replayer::use_log(const std::function<void(RequestLog&)>& action) {
  const Lock lock(mutex_);
  action(log_);
}

void Replayer::note_stored(const std::string& directory, const std::string& stamp) {
  const Lock lock(mutex_);
  stored_ = {directory, stamp};
  catch_up_log();
}

void Replayer::catch_up_log() {
  if (!stored_ || std::ranges::any_of(watches_, &Watch::is_checking)) return;
  log_.note_stored(stored_->first, stored_->second);
  stored_.reset();
}

std::string Replayer::await(std::size_t server) {
  Lock lock(mutex_);
  Watch& watch = watches_[server];
  // A check that is running may have found the server before this trainer's connection broke.
  const std::int64_t wanted = ++watch.checks_wanted;
  wake();
  // Each step of a check has a deadline.
  while (watch.failure.empty() && watch.checks_done < wanted) {
    checked_.wait_for(lock, kWaitSlice);
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  if (!watch.failure.empty()) watch.link.fail_lost(watch.failure);
  return watch.incarnation;
}

void Replayer::watch_all() {
  while (!is_stopping_) {
    std::vector<pollfd> polled;
    Lock lock(mutex_);
    for (const Watch& watch : watches_) {
      const bool is_idle = !watch.is_checking && watch.failure.empty();
      polled.push_back({.fd = is_idle ? watch.link.socket() : -1, .events = POLLIN});
    }
    lock.unlock();
    polled.push_back({.fd = wakeup_.read.get(), .events = POLLIN});
    if (::poll(polled.data(), polled.size(), -1) <= 0) continue;
    std::array<char, 64> bytes{};
    if (polled.back().revents != 0) std::ignore = ::read(polled.back().fd, bytes.data(), 64);
    lock.lock();
    for (std::size_t server = 0; server < watches_.size() && !is_stopping_; ++server) {
      Watch& watch = watches_[server];
      const bool is_due = polled[server].revents != 0 || watch.checks_done < watch.checks_wanted;
      if (!is_due || watch.is_checking || !watch.failure.empty()) continue;
      watch.is_checking = true;
      watch.check = std::async(std::launch::async, [this, server] { check(server); });
    }
  }
}

void Replayer::check(std::size_t server) {
  const InterruptScope stop([this] {
    if (is_stopping_) fail(ErrorKind::kSystem, "the client is closing");
  });
  Watch& watch = watches_[server];
  Lock lock(mutex_);
  const std::int64_t wanted = watch.checks_wanted;
  lock.unlock();
  std::string failure;
  try {
    reconnect(server);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  lock.lock();
  watch.failure = failure;
  watch.checks_done = wanted;
  watch.is_checking = false;
  catch_up_log();
  checked_.notify_all();
  wake();
}

void Replayer::reconnect(std::size_t server) {
  Watch& watch = watches_[server];
  std::string restored;
  std::int64_t sent = 0;
  for (int breaks = 0;; ++breaks) {
    std::string fault;
    use_log([&](const RequestLog& log) { fault = log.fault(); });
    const auto give_up = [&](const std::string& why) {
      fail(ErrorKind::kPeerLost, why, fault.empty() ? "" : ", and " + fault);
    };
    std::string incarnation;
    try {
      incarnation = watch.link.open(kReplayGreeting, timeout_, !fault.empty());
    } catch (const net::Broken& error) {
      give_up(error.what());
    }
    if (incarnation == watch.incarnation) return;
    if (!fault.empty()) give_up("it has been restarted");
    try {
      if (incarnation != restored) sent = restore(server);
      restored = incarnation;
      return replay(server, incarnation, sent);
    } catch (const net::Broken&) {
      if (breaks == kMaxBreaksOfAReplay) throw;
    }
  }
}

std::int64_t Replayer::restore(std::size_t server) {
  ServerLink& link = watches_[server].link;
  net::Frame frame;
  use_log([&](const RequestLog& log) {
    const ReplayOffer offer = log.offer();
    Writer out = Writer(frame).integer(Op::kRestore).integer(0);
    out.text(offer.directory).text(offer.stored);
    for (const std::string& stamp : offer.reaches) out.text(stamp);
  });
  link.send(frame.view(), Clock::now() + timeout_);
  link.receive(frame, Clock::now() + timeout_ + kTimeoutMargin);
  const std::string stamp = read_reply(frame, "its replacement could not be restored").text();
  const Lock lock(mutex_);
  return log_.sequence_at(stamp).value_or(-1);
}

void Replayer::replay(std::size_t server, const std::string& incarnation, std::int64_t& sent) {
  Watch& watch = watches_[server];
  net::Frame reply;
  while (true) {
    Lock lock(mutex_);
    if (log_.start() > sent)
      fail(ErrorKind::kPeerLost, "it has been restarted, and ", log_.fault());
    const std::optional<RequestLog::Entry> entry = log_.next_after(server, sent);
    if (!entry) {
      watch.incarnation = incarnation;
      return;
    }
    lock.unlock();
    watch.link.send(*entry->request, Clock::now() + timeout_);
    watch.link.receive(reply, Clock::now() + timeout_ + kTimeoutMargin);
    if (entry->has_succeeded) read_reply(reply, "its replacement has refused an earlier request");
    sent = entry->sequence;
  }
}

}  // namespace convoy::ps
