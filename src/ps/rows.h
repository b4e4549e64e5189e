#pragma once

#include <array>
#include <cstring>
#include <functional>

#include "base/memory.h"
#include "ps/budget.h"
#include "ps/keys.h"

namespace convoy::ps {

/// The header that is stored just before a row's floats.
struct RowHead {
  std::array<char, sizeof(Key)> key_bytes;  ///< Not a Key, whose alignment would waste 4 bytes.
  std::uint16_t count : 15;                 ///< How many pushes have named the row.
  std::uint16_t generation : 1;             ///< See SavedRows.
  std::uint16_t idle : 15;                  ///< The shrinks since the last such push.
  std::uint16_t is_unsaved : 1;

  [[nodiscard]] Key key() const {
    Key key = 0;
    std::memcpy(&key, key_bytes.data(), sizeof key);
    return key;
  }
};
static_assert(sizeof(RowHead) == 12);

inline RowHead& head_of(float* row) { return reinterpret_cast<RowHead*>(row)[-1]; }

/// Asks the processor for the two cache lines in which a row begins. A short row has no others.
inline void prefetch_row(float* row) {
  constexpr std::size_t kFloatsInACacheLine = 64 / sizeof(float);
  __builtin_prefetch(&head_of(row));
  __builtin_prefetch(row + kFloatsInACacheLine - 1);
}

/// A map from keys to rows of floats. Threads may look rows up side by side, while none adds any.
///
/// Rows lie one behind the other, in chunks that never move. The index is 256 hash tables that grow
/// apart, from staggered sizes, so that a batch rehashes about one 256th of it at most. A row costs
/// about 11 bytes beside its key and floats.
class Rows {
 public:
  Rows(std::size_t width, Budget& budget);
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;
  ~Rows();

  [[nodiscard]] std::size_t size() const { return size_; }
  /// The bytes of a row, with its head.
  [[nodiscard]] std::size_t stride() const { return stride_; }
  [[nodiscard]] std::size_t bytes() const { return size_ * stride_ + buckets_ * sizeof(Bucket); }

  /// Returns a row by its number. Rows are numbered in the order of their creation.
  [[nodiscard]] float* at(std::size_t number) const {
    std::byte* chunk = chunks_[number >> chunk_bits_].get();
    const std::size_t inside = number & ((std::size_t{1} << chunk_bits_) - 1);
    return reinterpret_cast<float*>(chunk + inside * stride_ + sizeof(RowHead));
  }

  /// Null if it is missing.
  [[nodiscard]] float* find(Key key) const;
  /// The same for a batch, with the cache misses overlapped. Returns how many are missing.
  std::size_t find(Keys keys, float** rows) const;
  std::size_t find(Keys keys, std::vector<float*>& rows) const {
    rows.resize(keys.size());
    return find(keys, rows.data());
  }

  /// What `count` more rows would take. Throws, naming the table, if there can be no more.
  [[nodiscard]] std::uint64_t bytes_for(std::size_t count, const std::string& table) const;
  /// A row of zeros for a key that is missing. Call `settle` after a batch of these.
  float* add(Key key);
  /// Reports the change in memory use to the budget.
  void settle();

  /// Drops the rows that `wanted` rejects, and frees their memory. The remaining rows move.
  void keep_if(const std::function<bool(float*)>& wanted);

 private:
  /// One cache line of the index.
  struct alignas(64) Bucket {
    static constexpr std::size_t kSlots = 12;

    std::array<std::uint8_t, kSlots> tags;  ///< Of the keys' hashes. 0: the slot is free.
    std::uint16_t used;
    std::uint16_t passed_on;  ///< A bit of each hash that found it full, and went to the next.
    std::array<std::uint32_t, kSlots> numbers;

    /// A bit for each slot that has this tag.
    [[nodiscard]] std::uint32_t slots_with(std::uint8_t tag) const;
  };
  static_assert(sizeof(Bucket) == 64);

  struct Segment {
    std::vector<Bucket> buckets;
    std::size_t used = 0;

    [[nodiscard]] std::size_t home_of(std::uint64_t hash) const {
      return ((hash & UINT32_MAX) * buckets.size()) >> 32;
    }
    void place(std::uint64_t hash, std::uint32_t number);
  };
  static constexpr std::size_t kSegments = 256;

  /// The first row with this hash that `matches`.
  template <typename Matches>
  float* probe(std::uint64_t hash, const Matches& matches) const;
  [[nodiscard]] std::uint64_t hash_of_row(std::size_t number) const;
  /// Grows a segment, if it must in order to hold `count` rows.
  void make_room(std::size_t segment_number, std::size_t count);

  std::size_t stride_;
  int chunk_bits_;
  Budget& budget_;
  std::vector<Memory> chunks_;
  std::array<Segment, kSegments> segments_;
  std::size_t size_ = 0;
  std::size_t buckets_ = 0;
  std::size_t settled_bytes_ = 0;
};

}  // namespace convoy::ps
