#pragma once

#include <condition_variable>
#include <future>
#include <thread>

#include "ps/request_log.h"
#include "ps/server_link.h"

namespace convoy::ps {

/// Brings a lost server's replacement up to date from this trainer's log.
///
/// A thread watches a second connection to each server, since the trainer's own thread may be
/// waiting for another trainer, which in turn waits for this replay. The requests take the usual
/// way through the server's rounds and barriers, so they apply in their first order. The last one
/// may be one that the trainer still waits for. When it sends that again, it gets the remembered
/// reply.
class Replayer {
 public:
  /// `incarnations` are those that the trainer's own connections have met.
  Replayer(const ClientOptions& options, std::int64_t client, std::uint64_t limit,
           const std::vector<std::string>& incarnations);
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;
  ~Replayer();

  /// Calls `action` with the log locked.
  void use_log(const std::function<void(RequestLog&)>& action);
  /// As RequestLog::note_stored.
  void note_stored(const std::string& directory, const std::string& stamp);

  /// For a trainer whose connection has broken. Waits until the server has all logged requests, and
  /// returns its incarnation. Throws a lost-peer error if that cannot be.
  std::string await(std::size_t server);

  /// For a forked child, which has none of the threads and must not destroy this object.
  void abandon();

 private:
  struct Watch {
    ServerLink link;
    std::string incarnation;  ///< The last that had all requests.
    std::string failure;
    std::int64_t checks_wanted = 0;
    std::int64_t checks_done = 0;
    bool is_checking = false;
    std::future<void> check;
  };
  using Lock = std::unique_lock<std::mutex>;

  void watch_all();
  void wake() const;
  void check(std::size_t server);
  /// Connects again, and replays if the server is a new one.
  void reconnect(std::size_t server);
  /// Has the server load a save, and returns the last sequence number that this covers.
  std::int64_t restore(std::size_t server);
  void replay(std::size_t server, const std::string& incarnation, std::int64_t& sent);
  /// Tells the log of a commit, once no replay needs the requests before it.
  void catch_up_log();

  Duration timeout_;
  Pipe wakeup_ = make_pipe();
  std::atomic<bool> is_stopping_ = false;
  std::mutex mutex_;
  std::condition_variable checked_;
  RequestLog log_;
  std::optional<std::pair<std::string, std::string>> stored_;  ///< For `catch_up_log`.
  std::vector<Watch> watches_;
  std::thread watcher_;
};

}  // namespace convoy::ps
