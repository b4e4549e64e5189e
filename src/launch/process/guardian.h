#pragma once

#include <sys/types.h>

#include <vector>

#include "base/environment.h"
#include "launch/process/guardian_process.h"

namespace convoy::launch {

/// A command, its environment and its CPUs in a file, since they can be larger than a message.
Fd describe_start(const std::vector<std::string>& command, const Environment& environment,
                  const std::vector<int>& cpus);

/// The launcher's hold on the small process that is the parent of all workers.
///
/// A parent-death signal reaches only children. The guardian is a subreaper, so every descendant
/// ends up as its child, and it kills them all when its socket to the launcher closes, whatever
/// ended the launcher. If the guardian is killed instead, the launcher does the same.
class Guardian {
 public:
  /// Forks. The process must not have other threads yet.
  explicit Guardian(const Revoker& revoke);
  Guardian(const Guardian&) = delete;
  Guardian& operator=(const Guardian&) = delete;
  ~Guardian();

  /// Starts a process in a session of its own.
  pid_t spawn(const std::vector<std::string>& command, const Environment& environment,
              const std::vector<int>& cpus, const Fd& out, const Fd& err);
  /// Treats an orphan among the descendants as a worker. False if it is not one that lives.
  bool adopt(pid_t pid);
  void signal_workers(int signal);
  /// Has this lease revoked if the launcher dies, so that the other nodes need not wait for its
  /// end. 0 takes that back.
  void entrust(std::int64_t lease);

  /// Ends all descendants: `signal` now, SIGKILL after `grace`. A later call can shorten the grace.
  /// The process groups of the `spared` workers get `signal` only once those have ended.
  void stop_all(int signal, Duration grace, const std::vector<pid_t>& spared = {});

  /// Readable when `next_tidings` has something.
  [[nodiscard]] int tidings_fd() const { return tidings_.get(); }
  /// Throws if the guardian has ended.
  std::optional<Tidings> next_tidings();

 private:
  std::int64_t ask(std::string_view order, const std::vector<int>& descriptors);

  pid_t pid_;
  Fd orders_;
  Fd tidings_;
};

}  // namespace convoy::launch
