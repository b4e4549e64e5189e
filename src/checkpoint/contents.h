#pragma once

// From a state in memory to the bytes of a rank's file.

#include <atomic>

#include "checkpoint/commit.h"
#include "checkpoint/layout.h"

namespace convoy::checkpoint {

/// A part of a checkpoint's state that other processes store. Either function may be empty, and any
/// thread may call them.
struct OutsidePart {
  /// Waits until it is stored. Returns false if it never will be, which drops the checkpoint.
  std::function<bool()> await;
  std::function<void()> after_commit;
};

/// A state at one moment.
class Contents {
 public:
  virtual ~Contents() = default;

  /// Copies rows of a tensor to `out`, in row-major order. A scalar has one row. The bytes may
  /// arrive as late as `finish_copies`.
  virtual void copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows,
                    std::byte* out) = 0;
  virtual void finish_copies() {}

  /// Like `copy`, but leaves the work to `copy_deferred`. Returns false, and does nothing, if the
  /// tensor might change before that has run.
  virtual bool defer_copy(std::size_t /*tensor*/, std::int64_t /*first_row*/, std::int64_t /*rows*/,
                          std::byte* /*out*/) {
    return false;
  }
  /// Follows the last `defer_copy`, on the same thread.
  virtual void guard_deferred() {}
  /// Runs on another thread. Returns false if a tensor has changed after all.
  virtual bool copy_deferred() { return true; }

  /// Returns a checksum of each tensor's elements, for comparing ranks. With a seed it may read
  /// only a few elements, chosen by the tensor's shape and that seed alone.
  virtual std::vector<std::uint64_t> checksums(const std::vector<std::size_t>& indices,
                                               std::optional<std::uint64_t> sample_seed);

  Values values;
  std::vector<TensorInfo> tensors;
  /// Begins to store a part of the state that lives elsewhere. A save calls it with its step, on
  /// all ranks, before anything is copied.
  std::function<OutsidePart(std::int64_t)> before_save;

 protected:
  /// Returns the checksum of the bytes that `copy` writes.
  std::uint64_t checksum_by_rows(std::size_t tensor);
};

/// Fills `out` with the bytes of a part's file. Returns whether some are left to `copy_deferred`.
bool copy_part(const Layout& layout, Contents& contents, std::byte* out, bool may_defer = false);

/// The same bytes, read a few rows at a time. A read fails once `moved_on` is set.
std::unique_ptr<fs::Source> live_source(std::shared_ptr<const Layout> layout,
                                        std::shared_ptr<Contents> contents,
                                        std::shared_ptr<std::atomic<bool>> moved_on);

/// Stores a part from such a source, and returns its receipt.
Manifest write_live_part(const Directory& directory, const Label& label,
                         const std::shared_ptr<Contents>& contents);

}  // namespace convoy::checkpoint
