#include "ps/table.h"

#include <cmath>

#include "base/checksum.h"
#include "ps/kernels.h"

namespace convoy::ps {
namespace {

/// To look a key up misses the cache, which takes about as long as to copy this many floats.
constexpr std::size_t kFloatsForALookup = 128;
/// A pull copies this many rows after it has found them, while they are still in the cache.
constexpr std::size_t kKeysInASlice = 512;

/// From 0 to below 1.
float fraction_of(std::uint64_t bits) { return static_cast<float>(bits & 0xffffff) * 0x1p-24F; }

void count_push(RowHead& head) {
  if (head.count < kMaxCount) ++head.count;
  head.idle = 0;
}

bool is_assignment(Change change) {
  return change == Change::kAssign || change == Change::kAssignIfAbsent;
}

void add_differences(const Spec& spec, std::span<float* const> rows, const float* values) {
  const std::size_t width = spec.width();
  const std::size_t added = spec.additive_width();
  for (float* row : rows) {
    if (row != nullptr) {
      for (std::size_t i = 0; i < added; ++i) row[i] += values[i];
      std::copy(values + added, values + width, row + added);
    }
    values += width;
  }
}

}  // namespace

Table::Table(Spec spec, Budget& budget, const Parallel& parallel)
    : rows(spec.width(), budget),
      candidates(0, budget),
      spec_(spec),
      budget_(budget),
      parallel_(parallel),
      locks_(stripes_for(parallel.threads)) {
  redeclare(std::move(spec));
}

void Table::redeclare(Spec spec) {
  spec_.check_same_rows(spec, "the one asked for");
  spec_ = std::move(spec);
  seed_ = mix(checksum_of(spec_.name()) + static_cast<std::uint64_t>(spec_.options().seed));
}

void Table::initialize(Key key, float* weights) const {
  const auto range = static_cast<float>(spec_.options().init_range);
  std::uint64_t state = mix(seed_ ^ static_cast<std::uint64_t>(key));
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < spec_.dim(); ++i) {
    bits = i % 2 == 0 ? mix(state += kGolden) : bits >> 32;
    weights[i] = (2 * fraction_of(bits) - 1) * range;
  }
}

float* Table::create(Key key) {
  float* row = rows.add_unsaved(key);
  initialize(key, row);
  return row;
}

Table::Found Table::find(Keys keys, std::size_t width, const RowsAction& action) {
  Found found{Stripes(keys, locks_.size()), std::vector<float*>(keys.size())};
  std::atomic<std::size_t> missing = 0;
  const auto index = index_.share();
  parallel_.run(locks_.size(), keys.size() * (kFloatsForALookup + width), [&](std::size_t stripe) {
    const std::size_t end = found.stripes.first(stripe + 1);
    for (std::size_t first = found.stripes.first(stripe); first < end; first += kKeysInASlice) {
      const auto slice = std::span(found.rows).subspan(first, std::min(kKeysInASlice, end - first));
      missing += rows.find(keys.subspan(first, slice.size()), slice.data());
      if (!action) continue;
      const std::scoped_lock lock(locks_[stripe].mutex);
      action(first, slice);
    }
  });
  found.missing = missing;
  return found;
}

void Table::for_stripes(Found& found, std::size_t width, const RowsAction& action) {
  parallel_.run(locks_.size(), found.rows.size() * width, [&](std::size_t stripe) {
    const std::span<float*> own = found.stripes.part(std::span(found.rows), stripe);
    if (own.empty()) return;
    const std::scoped_lock lock(locks_[stripe].mutex);
    action(found.stripes.first(stripe), own);
  });
}

Table::Found Table::pull(Keys keys, Columns columns, bool create, float* out) {
  const std::size_t width = spec_.width(columns);
  const RowsAction copy_out = [&](std::size_t first, std::span<float*> own) {
    gather(own, columns == Columns::kState ? spec_.dim() : 0, width, out + first * width);
  };
  Found found = find(keys, width, copy_out);
  if (found.missing == 0) return found;
  if (!create || !spec_.admits_all()) {
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (found.rows[i] != nullptr) continue;
      std::fill_n(out + i * width, width, 0.0F);
      if (spec_.admits_all() && columns != Columns::kState) initialize(keys[i], out + i * width);
    }
    return found;
  }
  Found added = found;
  {
    const auto lock = index_.own();
    budget_.require(rows.bytes_for(found.missing, spec_.name()), spec_.name());
    add_missing(Change::kAssign, keys, found, 0);
  }
  for (std::size_t i = 0; i < keys.size(); ++i)
    added.rows[i] = added.rows[i] == nullptr ? found.rows[i] : nullptr;
  for_stripes(added, width, copy_out);
  found.missing = 0;
  found.has_created = true;
  return found;
}

bool Table::would_admit(Key key, std::int64_t step) const {
  if (spec_.options().admit_count == 1) {
    const std::uint64_t draw = mix(mix(seed_ + step) ^ static_cast<std::uint64_t>(key));
    return static_cast<double>(draw >> 11) * 0x1p-53 < spec_.options().admit_probability;
  }
  float* candidate = candidates.find(key);
  return candidate != nullptr && head_of(candidate).count + 1 >= spec_.options().admit_count;
}

float* Table::admit(Key key, std::int64_t step) {
  if (would_admit(key, step)) {
    float* row = create(key);
    head_of(row).count = spec_.options().admit_count - 1;
    return row;
  }
  if (spec_.options().admit_count == 1) return nullptr;
  float* candidate = candidates.find(key);
  if (candidate == nullptr) candidate = candidates.add_unsaved(key);
  candidates.before_change({&candidate, 1});
  count_push(head_of(candidate));
  return nullptr;
}

/// Call it with the index owned. Another thread may have added some of the rows since they were
/// looked for.
void Table::add_missing(Change change, Keys keys, Found& found, std::int64_t step) {
  for (std::size_t i = 0; i < keys.size(); ++i) {
    float*& row = found.rows[i];
    if (row == nullptr) row = rows.find(keys[i]);
    if (row == nullptr) {
      row = is_assignment(change) ? create(keys[i]) : admit(keys[i], step);
    } else if (change == Change::kAssignIfAbsent) {
      row = nullptr;
    }
  }
  rows.settle();
  candidates.settle();
}

void Table::check(Change change, const Update& update) const {
  spec_.check_size(update.values.size(), update.keys.size(), columns_of(change));
  spec_.check_finite(update.values);
}

Table::Found Table::prepare(Change change, const Update& update) {
  check(change, update);
  Found found = find(update.keys, spec_.width());
  if (found.missing == 0) return found;
  const auto lock = index_.share();
  std::size_t admitted = 0;
  std::size_t noticed = 0;
  for (std::size_t i = 0; i < found.rows.size(); ++i) {
    if (found.rows[i] != nullptr) continue;
    if (spec_.admits_all() || is_assignment(change) || would_admit(update.keys[i], steps)) {
      ++admitted;
    } else if (spec_.options().admit_count > 1 && candidates.find(update.keys[i]) == nullptr) {
      ++noticed;
    }
  }
  found.bytes =
      rows.bytes_for(admitted, spec_.name()) + candidates.bytes_for(noticed, spec_.name());
  return found;
}

void Table::apply(Change change, const Update& update, Found& found, double rate_factor) {
  std::int64_t before = steps;
  const std::int64_t least = change == Change::kDifference ? update.steps : 0;
  while (!is_assignment(change) &&
         !steps.compare_exchange_weak(before, std::max(before + 1, least))) {
  }
  if (found.missing > 0 || change == Change::kAssignIfAbsent) {
    const auto lock = index_.own();
    add_missing(change, update.keys, found, before);
  }
  const std::size_t width = spec_.width(columns_of(change));
  for_stripes(found, spec_.width(), [&](std::size_t first, std::span<float*> own) {
    const float* values = update.values.data() + first * width;
    rows.before_change(own);
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (own[i] == nullptr) continue;
      count_push(head_of(own[i]));
      if (is_assignment(change)) std::copy_n(values + i * width, width, own[i]);
    }
    if (change == Change::kGradient) optimize(spec_, before + 1, rate_factor, own, values);
    if (change == Change::kDifference) add_differences(spec_, own, values);
  });
}

std::size_t Table::scan(SavedRows& of, std::byte* out, std::size_t most) {
  if (&of == &candidates) {
    const auto index = index_.own();
    return of.scan(out, most);
  }
  const auto index = index_.share();
  std::vector<std::unique_lock<std::mutex>> all;
  all.reserve(locks_.size());
  for (StripeLock& stripe : locks_) all.emplace_back(stripe.mutex);
  return of.scan(out, most);
}

std::size_t Table::shrink(const ShrinkOptions& options) {
  if (spec_.dense_size() > 0) fail_invalid("table '", spec_.name(), "' is dense, so cannot shrink");
  const auto survives = [&](RowHead& head) {
    const bool has_expired = options.max_idle && head.idle >= *options.max_idle;
    if (head.idle < kMaxCount) ++head.idle;
    head.count = static_cast<std::uint16_t>(head.count * options.decay);
    return !has_expired;
  };
  // An admitted key's count goes now, so that it starts afresh if its row is dropped.
  candidates.retain([&](float* candidate) {
    RowHead& head = head_of(candidate);
    return survives(head) && head.count > 0 && rows.find(head.key()) == nullptr;
  });
  const std::size_t before = rows.size();
  rows.retain([&](float* row) {
    return survives(head_of(row)) && head_of(row).count >= options.min_count;
  });
  return before - rows.size();
}

}  // namespace convoy::ps
