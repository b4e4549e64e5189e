#pragma once

#include <span>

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
  std::int64_t generation = 0;
  bool is_checkpoint = true;  ///< Otherwise it is stored only if the job ends without a later one.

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
  void seal(std::int64_t step, std::uint64_t part_size, const std::string& encoded_label);
  void mark_stored();
  /// Marks a copy of another node's snapshot.
  void mark_as_mirror();

  [[nodiscard]] bool is_mirror() const;
  /// Once the launcher has tried to mirror the present contents: from when it would mirror again.
  [[nodiscard]] std::optional<TimePoint> next_mirror_time() const;

  [[nodiscard]] bool is_stored() const;
  /// Nothing unless it is sealed.
  [[nodiscard]] std::optional<Image> image() const;

 private:
  Fd file_;
  Memory memory_;
  std::uint64_t capacity_ = 0;
};

/// The launcher's view of a snapshot that a running worker may refill or release at any time. It
/// maps nothing, since to touch released memory would raise SIGBUS.
class LiveSnapshot {
 public:
  struct Stamp {
    std::uint64_t serial;  ///< Differs for each filling.
    std::int64_t step;
    std::uint64_t part_size;
    std::uint64_t label_size;

    bool operator==(const Stamp&) const = default;
  };

  explicit LiveSnapshot(const Fd& file) : file_(file) {}

  /// Nothing unless it is sealed. What was read between two equal stamps is whole.
  [[nodiscard]] std::optional<Stamp> stamp() const;
  /// Reads from the part, which the label follows.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<char> out) const;
  void mark_mirrored(std::uint64_t serial, TimePoint next_time) const;

 private:
  const Fd& file_;
};

}  // namespace convoy::checkpoint
