#pragma once

// A server without its sockets: requests go in, replies come out.

#include <future>

#include "base/environment.h"
#include "ps/restoration.h"
#include "ps/trainer_sync.h"

namespace convoy::ps {

struct ServiceOptions {
  std::optional<std::uint64_t> memory_limit;
  /// How long a trainer without a connection is still waited for.
  Duration grace = 5s;
  /// Opens a client's directory of saves.
  std::function<checkpoint::Directory(const std::string&)> open = [](const std::string& url) {
    return checkpoint::Directory(url, current_environment());
  };
  SnapshotLimits snapshot_limits;
  int threads = 0;  ///< By default, one for each core.
};

/// What a server's connections share. A Caller answers each connection's requests.
class Service {
 public:
  /// How many clients' last replies are remembered, beside those that are connected.
  static constexpr std::size_t kMaxSessions = 16384;

  explicit Service(ServiceOptions options, Parallel parallel = {});

  TrainerSync& sync() { return sync_; }
  TableRegistry& registry() { return registry_; }

  /// Ends the waits whose deadlines have passed. Call it often.
  void tick();
  /// Waits for saves and loads, and forgets all other requests. Call it once none comes any more.
  void stop();

 private:
  friend class Caller;

  /// One client, over all its connections.
  struct Session {
    std::mutex mutex;
    std::int64_t sequence = 0;
    std::string reply;
    bool is_busy = false;
    std::vector<std::function<void()>> queued;  ///< To run when it is no longer busy.
  };

  std::shared_ptr<Session> admit(std::int64_t client, Partition partition);
  void forget(std::int64_t client);
  /// Returns whether the last loop was another client's, for the same directory.
  bool begin_loop(std::int64_t client, const std::string& directory);
  /// Runs a task that may take long on a thread of its own.
  void run_aside(std::function<void()> task);
  /// Call it before such a change applies. The launcher must not replace this server until the
  /// trainers know of it.
  void note_unlogged_change();
  /// Tells the launcher that it may replace this server, if a trainer has heard of all those
  /// changes.
  void offer_replacement(std::int64_t changes_heard);
  void restore(const ReplayOffer& offer, Partition partition);

  ServiceOptions options_;
  std::string incarnation_;
  Parallel parallel_;
  TableRegistry registry_;
  TrainerSync sync_;
  Restoration restoration_;
  std::atomic<std::int64_t> unlogged_changes_ = 0;  ///< Those of clients that keep no log.
  std::mutex offer_mutex_;
  std::atomic<bool> is_offered_ = false;

  std::mutex mutex_;
  std::optional<Partition> partition_;  ///< As the first client said.
  std::map<std::int64_t, std::shared_ptr<Session>> sessions_;
  std::pair<std::int64_t, std::string> last_loop_;
  std::list<std::future<void>> tasks_;
};

}  // namespace convoy::ps
