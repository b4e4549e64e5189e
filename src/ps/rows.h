#pragma once

#include <array>
#include <cstring>
#include <functional>

#include "base/memory.h"
#include "ps/budget.h"
#include "ps/keys.h"

namespace convoy::ps {

/// What lies in front of a row's floats.
struct RowHead {
  std::array<char, sizeof(Key)> key_bytes;  ///< Not a Key, whose alignment would waste 4 bytes.
  std::uint16_t count;                      ///< Of the pushes that named it.
  std::uint16_t idle : 15;                  ///< The shrinks since the last of those.
  std::uint16_t is_unsaved : 1;

  [[nodiscard]] Key key() const {
    Key key = 0;
    std::memcpy(&key, key_bytes.data(), sizeof key);
    return key;
  }
};
static_assert(sizeof(RowHead) == 12);

inline RowHead& head_of(float* row) { return reinterpret_cast<RowHead*>(row)[-1]; }

/// A map from keys to rows of floats, for one thread at a time.
///
/// Rows lie one behind the other, in chunks that never move. The index has 8 bytes a slot: 32 bits
/// of the key's hash, and the row's number. It is 256 open-addressed segments that grow apart, from
/// staggered sizes, so that a batch rehashes about one 256th of it at most, and reads no row to do
/// so. A row costs about 15 bytes beside its key and floats.
class Rows {
 public:
  Rows(std::size_t width, Budget& budget);
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;
  ~Rows();

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t bytes() const { return size_ * stride_ + slots_ * sizeof(Slot); }

  /// By the order of their making.
  [[nodiscard]] float* at(std::size_t number) const {
    std::byte* chunk = chunks_[number >> chunk_bits_].get();
    const std::size_t inside = number & ((std::size_t{1} << chunk_bits_) - 1);
    return reinterpret_cast<float*>(chunk + inside * stride_ + sizeof(RowHead));
  }

  /// Null if it is missing.
  [[nodiscard]] float* find(Key key) const;
  /// The same for a batch, with the cache misses overlapped. Returns how many are missing.
  std::size_t find(Keys keys, std::vector<float*>& rows) const;

  /// What `count` more rows would take. Throws, naming the table, if there can be no more.
  [[nodiscard]] std::uint64_t bytes_for(std::size_t count, const std::string& table) const;
  /// A row of zeros for a key that is missing. Call `settle` after a batch of these.
  float* add(Key key);
  /// Tells the budget.
  void settle();

  /// Drops the others and frees their memory. Rows move.
  void keep_if(const std::function<bool(float*)>& wanted);

 private:
  struct Slot {
    std::uint32_t hash;
    std::uint32_t number;  ///< From 1. 0: the slot is free.
  };
  struct Segment {
    std::vector<Slot> slots;
    std::size_t used = 0;

    [[nodiscard]] std::size_t home_of(std::uint32_t hash) const {
      return (hash * static_cast<std::uint64_t>(slots.size())) >> 32;
    }
    void place(Slot slot);
  };
  static constexpr std::size_t kSegments = 256;

  /// The first row with this hash that `matches`.
  template <typename Matches>
  float* probe(std::uint64_t hash, const Matches& matches) const;
  void make_room(std::uint64_t hash);

  std::size_t stride_;
  int chunk_bits_;
  Budget& budget_;
  std::vector<Memory> chunks_;
  std::array<Segment, kSegments> segments_;
  std::size_t size_ = 0;
  std::size_t slots_ = 0;
  std::size_t settled_bytes_ = 0;
};

}  // namespace convoy::ps
