#pragma once

#include <convoy/ps_client.h>

#include <future>
#include <list>

#include "train/embedding/table_gradients.h"

namespace convoy::train {

/// One batch of a table's rows.
struct Pull {
  std::string table;
  std::int64_t dim = 0;
  at::Tensor keys;  ///< On the CPU, and nobody else's.
  bool create = false;
};

/// Pulls that run in the background. Those that start together share a round trip. For one thread
/// at a time.
class Prefetches {
 public:
  static constexpr std::size_t kMaxForATable = 4;  ///< Older prefetches are dropped.

  explicit Prefetches(ps::Client client) : client_(std::move(client)) {}

  /// With `waits`, a pull that may create rows starts only in `start`.
  void add(std::vector<Pull> pulls, bool waits);
  /// Starts those that wait, or with `all` every pull anew.
  void start(bool all);

  /// Removes the prefetch of equal keys. Returns the function that waits for the rows, or that
  /// pulls them if there is none.
  std::function<at::Tensor()> take(const Pull& pull);

 private:
  struct Entry {
    Pull pull;
    at::Tensor rows;
    std::shared_future<void> arrived;  ///< Not valid while it waits.
    std::int64_t changes = 0;          ///< The client's count of changes when the pull started.
  };

  void start_together(const std::vector<Entry*>& entries);

  ps::Client client_;
  std::list<Entry> entries_;
};

}  // namespace convoy::train
