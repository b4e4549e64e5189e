#include "ps/rows.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"

namespace convoy::ps {
namespace {

constexpr std::size_t kChunkBytes = std::size_t{128} << 20;  ///< At most, and only once touched.
constexpr std::size_t kMaxRows = 4'000'000'000;
constexpr double kGrowth = 1.3;
constexpr std::size_t kMaxLoadPercent = 82;

/// Independent of `server_of`, which has the same top bits for all keys of a server.
std::uint64_t hash_of(Key key) { return mix(static_cast<std::uint64_t>(key)); }
std::size_t segment_of(std::uint64_t hash) { return hash >> 56; }

}  // namespace

Rows::Rows(std::size_t width, Budget& budget)
    : stride_(sizeof(RowHead) + width * sizeof(float)),
      chunk_bits_(static_cast<int>(std::bit_width(kChunkBytes / stride_)) - 1),
      budget_(budget) {}

// NOLINTNEXTLINE(bugprone-exception-escape): locking a mutex does not fail.
Rows::~Rows() { budget_.note(-static_cast<std::int64_t>(settled_bytes_)); }

template <typename Matches>
float* Rows::probe(std::uint64_t hash, const Matches& matches) const {
  const Segment& segment = segments_[segment_of(hash)];
  if (segment.slots.empty()) return nullptr;
  const auto low = static_cast<std::uint32_t>(hash);
  for (std::size_t index = segment.home_of(low);;) {
    const Slot slot = segment.slots[index];
    if (slot.number == 0) return nullptr;
    if (slot.hash == low && matches(at(slot.number - 1))) return at(slot.number - 1);
    if (++index == segment.slots.size()) index = 0;
  }
}

float* Rows::find(Key key) const {
  return probe(hash_of(key), [key](float* row) { return head_of(row).key() == key; });
}

std::size_t Rows::find(Keys keys, std::vector<float*>& rows) const {
  // Each key passes three stations, this many keys apart: its slot is asked for, its row is asked
  // for, and the key in that row is compared.
  constexpr std::size_t kApart = 16;
  rows.resize(keys.size());
  std::size_t missing = 0;
  for (std::size_t i = 0; i < keys.size() + 2 * kApart; ++i) {
    if (i < keys.size()) {
      const std::uint64_t hash = hash_of(keys[i]);
      const Segment& segment = segments_[segment_of(hash)];
      __builtin_prefetch(segment.slots.data() + segment.home_of(static_cast<std::uint32_t>(hash)));
    }
    if (const std::size_t j = i - kApart; j < keys.size()) {
      rows[j] = probe(hash_of(keys[j]), [](float*) { return true; });
      if (rows[j] != nullptr) __builtin_prefetch(&head_of(rows[j]));
    }
    if (const std::size_t k = i - 2 * kApart; k < keys.size()) {
      if (rows[k] != nullptr && head_of(rows[k]).key() != keys[k]) rows[k] = find(keys[k]);
      if (rows[k] == nullptr) ++missing;
    }
  }
  return missing;
}

std::uint64_t Rows::bytes_for(std::size_t count, const std::string& table) const {
  if (size_ + count > kMaxRows) {
    fail(ErrorKind::kSystem, "table '", table, "' would have more than ", kMaxRows,
         " rows on one server. Use more servers");
  }
  return count * (stride_ + sizeof(Slot) * 3 / 2);
}

void Rows::Segment::place(Slot slot) {
  std::size_t index = home_of(slot.hash);
  while (slots[index].number != 0) index = index + 1 == slots.size() ? 0 : index + 1;
  slots[index] = slot;
  ++used;
}

void Rows::make_room(std::uint64_t hash) {
  Segment& segment = segments_[segment_of(hash)];
  if ((segment.used + 1) * 100 <= segment.slots.size() * kMaxLoadPercent) return;
  // The sizes of all segments lie evenly between two steps of growth.
  double size = 4 * std::pow(kGrowth, static_cast<double>(segment_of(hash)) / kSegments);
  while (static_cast<std::size_t>(size) * kMaxLoadPercent < (segment.used + 1) * 100)
    size *= kGrowth;
  Segment larger{std::vector<Slot>(static_cast<std::size_t>(size))};
  for (const Slot slot : segment.slots) {
    if (slot.number != 0) larger.place(slot);
  }
  slots_ += larger.slots.size() - segment.slots.size();
  segment = std::move(larger);
}

float* Rows::add(Key key) {
  const std::uint64_t hash = hash_of(key);
  if (size_ >> chunk_bits_ == chunks_.size())
    chunks_.push_back(map_anonymous(stride_ << chunk_bits_));
  make_room(hash);
  float* row = at(size_++);
  segments_[segment_of(hash)].place(
      {static_cast<std::uint32_t>(hash), static_cast<std::uint32_t>(size_)});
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

  segments_.fill({});
  for (Segment& segment : segments_) segment.slots.shrink_to_fit();
  slots_ = 0;
  for (std::size_t number = 0; number < size_; ++number) {
    const std::uint64_t hash = hash_of(head_of(at(number)).key());
    make_room(hash);
    segments_[segment_of(hash)].place(
        {static_cast<std::uint32_t>(hash), static_cast<std::uint32_t>(number + 1)});
  }

  const std::size_t per_chunk = std::size_t{1} << chunk_bits_;
  chunks_.resize((size_ + per_chunk - 1) / per_chunk);
  const auto page = static_cast<std::size_t>(::getpagesize());
  const std::size_t kept = (size_ % per_chunk * stride_ + page - 1) / page * page;
  if (kept > 0 && kept < per_chunk * stride_)
    ::madvise(chunks_.back().get() + kept, per_chunk * stride_ - kept, MADV_DONTNEED);
  settle();
}

}  // namespace convoy::ps
