#pragma once

// From a state in memory to the bytes of a rank's file.

#include <atomic>

#include "checkpoint/commit.h"
#include "checkpoint/layout.h"

namespace convoy::checkpoint {

/// A state at one moment.
class Contents {
 public:
  virtual ~Contents() = default;

  /// Copies rows of a tensor to `out`, in row-major order. A scalar has one row.
  virtual void copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows,
                    std::byte* out) = 0;

  /// Returns the checksum of the elements that `copy` would write.
  virtual std::uint64_t checksum(std::size_t tensor);
  /// Returns the checksum of a few elements, chosen only by the tensor's shape and `seed`.
  virtual std::uint64_t sample_checksum(std::size_t tensor, std::uint64_t /*seed*/) {
    return checksum(tensor);
  }

  Values values;
  std::vector<TensorInfo> tensors;
  /// Stores a part of the state that lives elsewhere. A save calls it with its step, on all ranks,
  /// before anything is copied.
  std::function<void(std::int64_t)> before_save;
};

/// Fills `out` with the bytes of a part's file.
void copy_part(const Layout& layout, Contents& contents, std::byte* out);

/// The same bytes, read a few rows at a time. A read fails once `moved_on` is set.
std::unique_ptr<fs::Source> live_source(std::shared_ptr<const Layout> layout,
                                        std::shared_ptr<Contents> contents,
                                        std::shared_ptr<std::atomic<bool>> moved_on);

/// Stores a part from such a source, and returns its receipt.
Manifest write_live_part(const Directory& directory, const Label& label,
                         const std::shared_ptr<Contents>& contents);

}  // namespace convoy::checkpoint
