#pragma once

#include "ps/part.h"

namespace convoy::ps {

struct SnapshotLimits {
  /// A file has about this size. A save holds one file in memory, and so does a load.
  std::size_t file_bytes = std::size_t{64} << 20;
  /// For the copies of rows that have changed before they were written. By default a quarter of the
  /// save and at least 128 MiB, but at most half of the free memory.
  std::optional<std::size_t> queue_bytes;
};

/// A server's tables as they stood at one moment, while pushes go on. One thread must call
/// `discard` unless `write` has succeeded. Until then the tables must stay, and must not shrink.
class TableSnapshot {
 public:
  /// No other thread may use the tables while it is constructed, which takes no time.
  TableSnapshot(const std::vector<Table*>& tables, bool only_unsaved, const SnapshotLimits& limits);

  [[nodiscard]] int file_count() const { return file_count_; }
  [[nodiscard]] std::size_t row_count() const { return row_count_; }

  /// Stores the files, from the one that `label` names on, and returns their receipts as one.
  checkpoint::Manifest write(const checkpoint::Directory& directory, checkpoint::Label label,
                             Partition partition);
  void discard();

  /// The share of their limit that the queued copies take. Any thread may ask.
  [[nodiscard]] double queue_load() const;

 private:
  struct Source {
    std::size_t index;
    Table* table;
    SavedRows* rows;
    std::size_t left;
  };

  /// Moves the rows of the next file into the buffer.
  std::vector<RawBlock> fill_buffer(int files_left);
  static void drain(Source& source, std::byte* out, std::size_t count);

  std::vector<SavedTable> tables_;
  std::vector<Source> sources_;
  std::size_t row_count_ = 0;
  std::size_t bytes_left_ = 0;
  std::size_t buffer_bytes_ = 0;
  std::size_t queue_limit_ = 0;
  int file_count_ = 1;
  Memory buffer_;
};

}  // namespace convoy::ps
