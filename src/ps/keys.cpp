#include "ps/keys.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "ps/kernels.h"

namespace convoy::ps {

std::size_t stripes_for(int threads) {
  // With several stripes for each thread, one that joins a batch late takes fewer of them.
  constexpr std::size_t kStripesForAThread = 4;
  return threads == 1 ? 1 : std::min(std::bit_ceil(kStripesForAThread * threads), kMaxStripes);
}

Stripes::Stripes(Keys keys, std::size_t count) : joined_(kMaxStripes / count) {
  std::size_t stripe = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::size_t own = stripe_of(keys[i]);
    if (own == stripe) continue;
    if (own < stripe) fail_invalid("a message is malformed: its keys are out of order");
    while (stripe < own) starts_[++stripe] = i;
  }
  while (stripe < kMaxStripes) starts_[++stripe] = keys.size();
}

void KeySet::index(std::span<const Keys> lists) {
  constexpr std::size_t kMaxKeys = std::size_t{1} << 30;
  std::size_t total = 0;
  for (const Keys keys : lists) total += keys.size();
  if (total > kMaxKeys) fail_invalid("a batch has ", total, " keys, and the limit is ", kMaxKeys);
  const std::size_t mask = std::bit_ceil(2 * total + 1) - 1;
  slots_.assign(mask + 1, 0);
  unique_.resize(total + 1);
  places_.resize(total);

  // A slot holds a place plus 1. Place 0 of `unique_` is borrowed for the key being looked for, so
  // that an empty slot matches too: whether a key is new is too random to branch on.
  std::uint32_t count = 0;
  std::uint32_t* place = places_.data();
  for (const Keys keys : lists) {
    for (const Key key : keys) {
      unique_[0] = key;
      std::size_t at = mix(static_cast<std::uint64_t>(key)) & mask;
      while (unique_[slots_[at]] != key) at = (at + 1) & mask;
      const std::uint32_t is_new = slots_[at] == 0 ? 1 : 0;
      count += is_new;
      slots_[at] += is_new * count;
      unique_[slots_[at]] = key;
      *place++ = slots_[at] - 1;
    }
  }
  unique_.resize(count + 1);
  unique_.erase(unique_.begin());
}

void sum_by_key(const KeySet& set, std::span<const Keys> keys, std::span<const float* const> values,
                std::size_t dim, float* sums) {
  std::vector<float*> rows(set.unique().size());
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = &sums[i * dim];
  std::span<const std::uint32_t> places = set.places();
  std::uint32_t seen = 0;
  for (std::size_t list = 0; list < keys.size(); ++list) {
    add_up(places.first(keys[list].size()), values[list], dim, rows.data(), seen);
    places = places.subspan(keys[list].size());
  }
}

}  // namespace convoy::ps
