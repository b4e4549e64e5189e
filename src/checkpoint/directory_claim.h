#pragma once

#include <atomic>
#include <future>

#include "checkpoint/directory_lock.h"

namespace convoy::checkpoint {

/// Rank 0's DirectoryLock. A job that resumes from memory trains on while it takes the lock, and
/// also if storage refuses.
class DirectoryClaim {
 public:
  /// Without `in_background`, it throws unless it has got the lock.
  DirectoryClaim(Directory directory, Holder self, Notes notes, std::int64_t least_number,
                 bool in_background);
  DirectoryClaim(const DirectoryClaim&) = delete;
  DirectoryClaim& operator=(const DirectoryClaim&) = delete;
  ~DirectoryClaim() { is_closing_ = true; }

  /// The lock's number, or the least that it may get. Any thread may ask.
  [[nodiscard]] std::int64_t number() const { return number_; }
  /// Takes the lock unless it has it already, and returns its number.
  std::int64_t ensure();

 private:
  void take_lock();

  Directory directory_;
  Holder self_;
  Notes notes_;
  std::atomic<std::int64_t> number_;
  std::atomic<bool> is_closing_ = false;
  std::optional<DirectoryLock> lock_;
  std::future<void> first_try_;
};

}  // namespace convoy::checkpoint
