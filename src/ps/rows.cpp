#include "ps/rows.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/error.h"

namespace convoy::ps {
namespace {

constexpr std::size_t kChunkBytes = std::size_t{128} << 20;  ///< At most, and only once touched.
constexpr std::size_t kMaxRows = 4'000'000'000;
constexpr std::size_t kKeysAhead = 32;
constexpr double kGrowth = 1.25;
constexpr std::size_t kMaxLoadPercent = 90;
constexpr std::size_t kIndexBytesForARow = 8;  ///< An upper bound, except in a small table.

/// Independent of `server_of`, which has the same top bits for all keys of a server.
std::uint64_t hash_of(Key key) { return mix(static_cast<std::uint64_t>(key)); }
std::size_t segment_of(std::uint64_t hash) { return hash >> 56; }
std::uint8_t tag_of(std::uint64_t hash) { return std::max<std::uint8_t>(hash >> 32, 1); }
std::uint16_t passing_bit_of(std::uint64_t hash) { return 1U << (hash >> 40 & 15); }

/// Returns the pages that lie wholly in this memory to the kernel. They then read as zeros.
void release_pages(std::span<std::byte> memory) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  void* first = memory.data();
  std::size_t bytes = memory.size();
  if (std::align(page, page, first, bytes) != nullptr)
    ::madvise(first, bytes / page * page, MADV_DONTNEED);
}

}  // namespace

Rows::Rows(std::size_t width, Budget& budget)
    : stride_(sizeof(RowHead) + width * sizeof(float)),
      chunk_bits_(static_cast<int>(std::bit_width(kChunkBytes / stride_)) - 1),
      budget_(budget) {}

// NOLINTNEXTLINE(bugprone-exception-escape): locking a mutex does not fail.
Rows::~Rows() { budget_.note(-static_cast<std::int64_t>(settled_bytes_)); }

inline std::uint32_t Rows::Bucket::slots_with(std::uint8_t tag) const {
  std::uint32_t slots = 0;
#ifdef __SSE2__
  const __m128i bytes = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
  slots = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(static_cast<char>(tag))));
#else
  for (std::size_t slot = 0; slot < kSlots; ++slot) slots |= (tags[slot] == tag ? 1U : 0U) << slot;
#endif
  return slots & ((1 << kSlots) - 1);
}

template <typename Matches>
float* Rows::probe(std::uint64_t hash, const Matches& matches) const {
  const Segment& segment = segments_[segment_of(hash)];
  if (segment.buckets.empty()) return nullptr;
  // A segment is never full, so the probe ends at a bucket that has not overflowed.
  for (std::size_t index = segment.home_of(hash);;) {
    const Bucket& bucket = segment.buckets[index];
    for (std::uint32_t slots = bucket.slots_with(tag_of(hash)); slots != 0; slots &= slots - 1) {
      float* row = at(bucket.numbers[std::countr_zero(slots)]);
      if (matches(row)) return row;
    }
    if ((bucket.passed_on & passing_bit_of(hash)) == 0) return nullptr;
    if (++index == segment.buckets.size()) index = 0;
  }
}

float* Rows::find(Key key) const {
  return probe(hash_of(key), [key](float* row) { return head_of(row).key() == key; });
}

std::size_t Rows::find(Keys keys, float** rows) const {
  if (size_ == 0) {
    std::fill_n(rows, keys.size(), nullptr);
    return keys.size();
  }
  // A key passes three stages, kKeysAhead keys apart, so that its two cache misses overlap with the
  // work on other keys: its bucket is asked for, then its most likely row, and then that is
  // checked.
  static constexpr Bucket kEmpty{};
  std::array<const Bucket*, kKeysAhead> homes{};
  std::array<std::uint8_t, kKeysAhead> tags{};
  std::vector<std::size_t> left;
  for (std::size_t i = 0; i < keys.size() + 2 * kKeysAhead; ++i) {
    const std::size_t place = i % kKeysAhead;
    if (const std::size_t checked = i - 2 * kKeysAhead; i >= 2 * kKeysAhead) {
      if (head_of(rows[checked]).key() != keys[checked]) left.push_back(checked);
    }
    if (const std::size_t guessed = i - kKeysAhead; guessed < keys.size()) {
      const std::uint32_t slots = homes[place]->slots_with(tags[place]);
      rows[guessed] =
          at(homes[place]->numbers[std::countr_zero(slots | 1U << (Bucket::kSlots - 1))]);
      prefetch_row(rows[guessed]);
      if (slots == 0) __builtin_prefetch(homes[place] + 1);
    }
    if (i < keys.size()) {
      const std::uint64_t hash = hash_of(keys[i]);
      const Segment& segment = segments_[segment_of(hash)];
      homes[place] = segment.buckets.empty() ? &kEmpty : &segment.buckets[segment.home_of(hash)];
      tags[place] = tag_of(hash);
      __builtin_prefetch(homes[place]);
    }
  }
  // The keys left are the missing ones and about a tenth of the others. Overlap their cache misses
  // too.
  for (const std::size_t i : left) {
    probe(hash_of(keys[i]), [](float* row) {
      prefetch_row(row);
      return false;
    });
  }
  std::size_t missing = 0;
  for (const std::size_t i : left) {
    rows[i] = find(keys[i]);
    if (rows[i] == nullptr) ++missing;
  }
  return missing;
}

std::uint64_t Rows::bytes_for(std::size_t count, const std::string& table) const {
  if (size_ + count > kMaxRows) {
    fail(ErrorKind::kSystem, "table '", table, "' would have more than ", kMaxRows,
         " rows on one server. Use more servers");
  }
  return count * (stride_ + kIndexBytesForARow);
}

void Rows::Segment::place(std::uint64_t hash, std::uint32_t number) {
  std::size_t index = home_of(hash);
  for (; buckets[index].used == Bucket::kSlots; index = index + 1 == buckets.size() ? 0 : index + 1)
    buckets[index].passed_on |= passing_bit_of(hash);
  Bucket& bucket = buckets[index];
  bucket.tags[bucket.used] = tag_of(hash);
  bucket.numbers[bucket.used++] = number;
  ++used;
}

std::uint64_t Rows::hash_of_row(std::size_t number) const {
  return hash_of(head_of(at(number)).key());
}

void Rows::make_room(std::size_t segment_number, std::size_t count) {
  const auto suffices = [count](std::size_t buckets) {
    return count * 100 <= buckets * Bucket::kSlots * kMaxLoadPercent;
  };
  Segment& segment = segments_[segment_number];
  if (suffices(segment.buckets.size())) return;
  // The sizes of all segments lie evenly between two steps of growth.
  double size = std::pow(kGrowth, static_cast<double>(segment_number) / kSegments);
  while (!suffices(static_cast<std::size_t>(size))) size *= kGrowth;
  Segment larger{std::vector<Bucket>(static_cast<std::size_t>(size))};

  // The keys are in the rows, which lie all over the memory.
  constexpr std::size_t kBucketsAhead = 2;
  std::vector<Bucket>& old = segment.buckets;
  for (std::size_t i = 0; i < old.size() + kBucketsAhead; ++i) {
    for (std::size_t slot = 0; i < old.size() && slot < old[i].used; ++slot)
      __builtin_prefetch(&head_of(at(old[i].numbers[slot])));
    if (i < kBucketsAhead) continue;
    const Bucket& bucket = old[i - kBucketsAhead];
    for (const std::uint32_t number : std::span(bucket.numbers).first(bucket.used))
      larger.place(hash_of_row(number), number);
  }
  buckets_ += larger.buckets.size() - old.size();
  // The allocator would keep these pages, though no later segment is small enough to reuse them.
  release_pages(std::as_writable_bytes(std::span(old)));
  segment = std::move(larger);
}

float* Rows::add(Key key) {
  const std::uint64_t hash = hash_of(key);
  if (size_ >> chunk_bits_ == chunks_.size())
    chunks_.push_back(map_anonymous(stride_ << chunk_bits_));
  Segment& segment = segments_[segment_of(hash)];
  make_room(segment_of(hash), segment.used + 1);
  segment.place(hash, static_cast<std::uint32_t>(size_));
  float* row = at(size_++);
  std::memset(&head_of(row), 0, stride_);
  std::memcpy(head_of(row).key_bytes.data(), &key, sizeof key);
  return row;
}

void Rows::settle() {
  if (bytes() == settled_bytes_) return;
  budget_.note(static_cast<std::int64_t>(bytes() - settled_bytes_));
  settled_bytes_ = bytes();
}

void Rows::keep_if(const std::function<bool(float*)>& wanted) {
  const std::size_t before = std::exchange(size_, 0);
  for (std::size_t number = 0; number < before; ++number) {
    if (wanted(at(number))) std::memmove(&head_of(at(size_++)), &head_of(at(number)), stride_);
  }
  if (size_ == before) return;

  std::array<std::size_t, kSegments> counts{};
  for (std::size_t number = 0; number < size_; ++number) ++counts[segment_of(hash_of_row(number))];
  buckets_ = 0;
  for (std::size_t number = 0; number < kSegments; ++number) {
    segments_[number] = Segment();
    make_room(number, counts[number]);
  }
  for (std::size_t number = 0; number < size_; ++number) {
    const std::uint64_t hash = hash_of_row(number);
    segments_[segment_of(hash)].place(hash, static_cast<std::uint32_t>(number));
  }

  const std::size_t per_chunk = std::size_t{1} << chunk_bits_;
  chunks_.resize((size_ + per_chunk - 1) / per_chunk);
  if (const std::size_t kept = size_ % per_chunk; kept > 0)
    release_pages(std::span(chunks_.back().get(), per_chunk * stride_).subspan(kept * stride_));
  settle();
}

}  // namespace convoy::ps
