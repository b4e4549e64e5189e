#pragma once

#include "base/fd.h"
#include "base/memory.h"
#include "checkpoint/directory.h"

namespace convoy::checkpoint {

/// All that it takes to store a part, beside its bytes.
struct Label {
  std::string directory;
  std::string run;
  Id id;
  int rank = 0;
  int world_size = 1;
  int keep = 1;
  std::int64_t time = 0;
  Values values;

  [[nodiscard]] std::string encode() const;
  static Label decode(std::string_view bytes);
};

/// A part in memory, as it will be in its file.
struct Image {
  Label label;
  Memory data;
  std::uint64_t size = 0;

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(data.get()), size};
  }
};

/// Shared memory for one part: a memfd, which lives for as long as any process has its descriptor.
/// It describes itself, so that the launcher can store it, and it is never taken for whole while it
/// is being filled.
class Snapshot {
 public:
  Snapshot();
  /// Opens a snapshot that another process has made and no longer writes to.
  explicit Snapshot(Fd file);

  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }

  /// Makes room for a part and its label, with all pages in place: first touches would make a copy
  /// many times slower. Returns false where the system refuses.
  bool reserve(std::uint64_t bytes);
  /// Gives the memory back, in all processes.
  void release();

  /// Where the part goes. The snapshot holds nothing until it is sealed.
  std::byte* begin_filling();
  void seal(std::uint64_t part_size, const std::string& encoded_label);
  void mark_stored();

  [[nodiscard]] bool is_stored() const;
  /// Nothing unless it is sealed.
  [[nodiscard]] std::optional<Image> image() const;

 private:
  struct Control;
  [[nodiscard]] Control& control() const;

  Fd file_;
  Memory memory_;
  std::uint64_t capacity_ = 0;
};

}  // namespace convoy::checkpoint
