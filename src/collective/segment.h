#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"

namespace convoy::collective {

/// Mapped memory that other processes map too. It is a memfd, so it has no name to leak, takes
/// nothing from /dev/shm, and is gone with its last user.
class Segment {
 public:
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  Segment(const Fd& file, std::size_t bytes);
  Segment(Segment&& other) noexcept;
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Asks for huge pages from `start`, which is aligned to one. They spare a pass over a large
  /// buffer most of its TLB misses, and shared memory gets none by default.
  static void use_huge_pages(std::byte* start, std::size_t bytes);

 private:
  void* reserved_;
  std::byte* data_;
  std::size_t bytes_;
};

/// Sockets from member 0 to every other member of a group, over which it hands out segments.
class SegmentSource {
 public:
  /// `ranks` holds the number by which errors name each member.
  SegmentSource(const std::string& name, int member, std::vector<int> ranks, TimePoint deadline);

  /// Every member calls this with the same size, and gets the same zeroed memory.
  Segment share(std::size_t bytes, TimePoint deadline);

 private:
  void accept_members(const std::string& name, TimePoint deadline);
  void connect_to_first(const std::string& name, TimePoint deadline);

  int member_;
  std::vector<int> ranks_;
  std::vector<Fd> sockets_;  ///< By member.
};

/// The error for a rank that has died or left.
[[noreturn]] void fail_peer_lost(int rank, const std::string& what_happened);

}  // namespace convoy::collective
