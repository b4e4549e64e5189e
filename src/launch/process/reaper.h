#pragma once

#include <sys/types.h>

#include <vector>

#include "base/environment.h"
#include "launch/process/reaper_process.h"
#include "protocol/process_spec.h"

namespace convoy::launch {

/// The launcher's handle to the reaper, the small process that is the parent of all workers.
///
/// A parent-death signal reaches only children. The reaper is a subreaper, so every descendant
/// ends up as its child, and it kills them all when its socket to the launcher closes, whatever
/// ended the launcher. If the reaper is killed instead, the launcher does the same.
class Reaper {
 public:
  /// Forks. The process must not have other threads yet.
  explicit Reaper(const Revoker& revoke);
  Reaper(const Reaper&) = delete;
  Reaper& operator=(const Reaper&) = delete;
  ~Reaper();

  /// Starts a process in a session of its own.
  pid_t spawn(const protocol::ProcessSpec& spec, const Fd& out, const Fd& err);
  /// Treats an orphaned descendant as a worker. Returns false unless `pid` is such a living orphan.
  bool adopt(pid_t pid);
  /// Exempts one process group from `signal_workers` and `stop_all`. 0 cancels that.
  void keep(pid_t group);
  void signal_workers(int signal);
  /// Asks the reaper to revoke this lease if the launcher dies, so that the other nodes need not
  /// wait for it to expire. 0 cancels the request.
  void watch_lease(std::int64_t lease);

  /// Ends all descendants: `signal` now, SIGKILL after `grace`. A later call can shorten the grace.
  /// The process groups of the `spared` workers get `signal` only once those have ended.
  void stop_all(int signal, Duration grace, const std::vector<pid_t>& spared = {});

  /// Readable when `next_exit` has something.
  [[nodiscard]] int exits_fd() const { return exits_.get(); }
  /// Throws if the reaper has ended.
  std::optional<ExitStatus> next_exit();

 private:
  std::int64_t ask(std::string_view request, const std::vector<int>& descriptors);

  pid_t pid_;
  Fd requests_;
  Fd exits_;
};

}  // namespace convoy::launch
