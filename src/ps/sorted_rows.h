#pragma once

#include <queue>

#include "base/fd.h"
#include "ps/keys.h"

namespace convoy::ps {

/// A temporary file in TMPDIR that has no name. It is written first, and then read.
class ScratchFile {
 public:
  ScratchFile();

  void append(const void* bytes, std::size_t count);
  [[nodiscard]] std::uint64_t size() const { return size_; }
  void read(std::uint64_t offset, std::span<char> out);

 private:
  void flush();

  std::string directory_;
  Fd file_;
  std::string pending_;
  std::uint64_t size_ = 0;
};

/// Sorts more rows than fit into memory. Of rows with equal keys, the one that was added last wins.
class SortedRows {
 public:
  explicit SortedRows(std::size_t row_bytes) : record_bytes_(sizeof(Key) + row_bytes) {}

  /// Adds one sorted run to the file. No `add` may follow `next`.
  void add(Keys keys, const std::byte* rows);

  struct Row {
    Key key;
    std::string_view bytes;  ///< Valid until the next call.
  };
  /// Returns the rows by rising key, and then nothing.
  std::optional<Row> next();

 private:
  struct Run {
    std::uint64_t offset;
    std::uint64_t end;
    std::string buffer;
    std::size_t place = 0;  ///< Of the run's next record in `buffer`.
  };
  /// A run's next key, and minus its number, so that the newest run comes first.
  using Head = std::pair<Key, std::int64_t>;

  void enqueue(std::size_t number);

  std::size_t record_bytes_;
  ScratchFile file_;
  std::vector<Run> runs_;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads_;
  bool has_begun_ = false;
  std::string row_;
};

}  // namespace convoy::ps
