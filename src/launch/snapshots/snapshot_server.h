#pragma once

#include <atomic>
#include <future>
#include <list>
#include <map>
#include <mutex>

#include "base/wire.h"
#include "checkpoint/snapshot.h"
#include "net/loop.h"
#include "net/stream.h"

namespace convoy::launch {

/// A snapshot that no process writes to any more.
struct HeldPart {
  checkpoint::Snapshot snapshot;
  checkpoint::Image image;
  std::optional<net::Endpoint> origin;  ///< For a mirror, the server of the node that made it.
};

/// Answers the requests of `checkpoint/snapshot_requests.h`, with a thread for each: it takes in
/// another node's mirrors, and lets the workers of other nodes read this node's snapshots.
class SnapshotServer {
 public:
  /// Throws if it cannot listen.
  SnapshotServer(net::Loop& loop, const net::Endpoint& address, std::string token);
  SnapshotServer(const SnapshotServer&) = delete;
  SnapshotServer& operator=(const SnapshotServer&) = delete;
  ~SnapshotServer() { is_closing_ = true; }

  /// Sets the parts that may be read.
  void offer(std::vector<checkpoint::Image> images);
  /// Returns the complete mirrors of generations up to `generation`, and refuses further ones.
  std::vector<HeldPart> take_mirrors(std::int64_t generation);

 private:
  void accept();
  void serve(const Fd& socket);
  void serve_read(net::Stream& stream, WireReader& request);
  void receive_mirror(net::Stream& stream, WireReader& request);

  std::string token_;
  Fd listener_;
  net::ReadWatch watch_;
  std::atomic<bool> is_closing_ = false;

  std::mutex mutex_;
  std::vector<checkpoint::Image> offered_;
  /// By the generation, and the sender's name for the slot.
  std::map<std::pair<std::int64_t, std::string>, HeldPart> mirrors_;
  std::int64_t taken_generation_ = 0;
  std::list<std::future<void>> connections_;  ///< Only the loop's thread uses it.
};

}  // namespace convoy::launch
