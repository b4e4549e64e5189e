#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "base/clock.h"
#include "base/fd.h"

namespace convoy::launch {

/// A file or a terminal that a Writer writes to.
struct Target {
  Fd fd;
  std::string name;
  std::atomic<int> error = 0;  ///< The errno of the last write that failed.
};

/// Writes on a thread of its own, so that a slow disk or terminal stops neither the launcher nor,
/// through full pipes, its workers.
class Writer {
 public:
  static constexpr std::size_t kCapacity = std::size_t{8} << 20;

  /// When the queue is full, `write` blocks, but for at most a second at once and for no more than
  /// `waiting_share` of the total time. That absorbs bursts and bounds the cost of a slow target.
  explicit Writer(double waiting_share);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  /// Waits for the queue to drain while the target keeps accepting bytes, for up to 30 s. Returns
  /// roughly how many bytes are left.
  std::size_t close();

  /// Returns false if the bytes were dropped. Urgent ones may use a reserve of 1 MiB.
  bool write(const std::shared_ptr<Target>& target, std::string bytes, bool urgent = false);

 private:
  struct Queue;
  static void serve(Queue& queue);

  std::shared_ptr<Queue> queue_;
  double waiting_share_;
  Duration patience_;
  TimePoint patience_as_of_;
  std::thread thread_;
};

}  // namespace convoy::launch
