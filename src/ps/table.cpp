#include "ps/table.h"

#include <cmath>

#include "base/checksum.h"
#include "ps/kernels.h"

namespace convoy::ps {
namespace {

/// From 0 to below 1.
float fraction_of(std::uint64_t bits) { return static_cast<float>(bits & 0xffffff) * 0x1p-24F; }

void count_push(RowHead& head) {
  if (head.count < kMaxCount) ++head.count;
  head.idle = 0;
}

bool is_assignment(Change change) {
  return change == Change::kAssign || change == Change::kAssignIfAbsent;
}

}  // namespace

Table::Table(Spec spec, Budget& budget)
    : rows(spec.width(), budget), candidates(0, budget), spec_(spec), budget_(budget) {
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

void Table::mark_unsaved(float* row) {
  unsaved += 1 - head_of(row).is_unsaved;
  head_of(row).is_unsaved = 1;
}

/// A client sends no key twice, but the table does not depend on that.
float* Table::find_or_create(Key key) {
  float* row = rows.find(key);
  if (row != nullptr) return row;
  row = rows.add(key);
  initialize(key, row);
  mark_unsaved(row);
  return row;
}

void Table::pull(Keys keys, Columns columns, bool create, float* out) {
  const std::size_t missing = rows.find(keys, found_);
  const std::size_t width = spec_.width(columns);
  create &= spec_.admits_all();
  if (create) budget_.require(rows.bytes_for(missing, spec_.name()), spec_.name());
  for (std::size_t i = 0; missing > 0 && i < keys.size(); ++i) {
    if (found_[i] != nullptr) continue;
    if (create) {
      found_[i] = find_or_create(keys[i]);
      continue;
    }
    std::fill_n(out + i * width, width, 0.0F);
    if (spec_.admits_all() && columns != Columns::kState) initialize(keys[i], out + i * width);
  }
  gather(found_, columns == Columns::kState ? spec_.dim() : 0, width, out);
  rows.settle();
}

bool Table::wins_draw(Key key) const {
  const std::uint64_t draw = mix(mix(seed_ + steps) ^ static_cast<std::uint64_t>(key));
  return static_cast<double>(draw >> 11) * 0x1p-53 < spec_.options().admit_probability;
}

bool Table::would_admit(Key key) const {
  if (spec_.options().admit_count == 1) return wins_draw(key);
  float* candidate = candidates.find(key);
  return candidate != nullptr && head_of(candidate).count + 1 >= spec_.options().admit_count;
}

float* Table::admit(Key key) {
  if (would_admit(key)) {
    float* row = find_or_create(key);
    head_of(row).count = spec_.options().admit_count - 1;
    return row;
  }
  if (spec_.options().admit_count == 1) return nullptr;
  float* candidate = candidates.find(key);
  RowHead& head = head_of(candidate != nullptr ? candidate : candidates.add(key));
  count_push(head);
  head.is_unsaved = 1;
  return nullptr;
}

std::uint64_t Table::prepare(Change change, const Update& update) {
  spec_.check_size(update.values.size(), update.keys.size(), columns_of(change));
  spec_.check_finite(update.values);
  const std::size_t missing = rows.find(update.keys, found_);
  if (spec_.admits_all() || is_assignment(change)) return rows.bytes_for(missing, spec_.name());
  std::size_t admitted = 0;
  std::size_t noticed = 0;
  for (std::size_t i = 0; i < found_.size(); ++i) {
    if (found_[i] != nullptr) continue;
    if (would_admit(update.keys[i])) {
      ++admitted;
    } else if (spec_.options().admit_count > 1 && candidates.find(update.keys[i]) == nullptr) {
      ++noticed;
    }
  }
  return rows.bytes_for(admitted, spec_.name()) + candidates.bytes_for(noticed, spec_.name());
}

void Table::apply(Change change, const Update& update) {
  const float* values = update.values.data();
  for (std::size_t i = 0; i < found_.size(); ++i) {
    float*& row = found_[i];
    if (row != nullptr && change == Change::kAssignIfAbsent) continue;
    if (row == nullptr)
      row = is_assignment(change) ? find_or_create(update.keys[i]) : admit(update.keys[i]);
    if (row == nullptr) continue;
    count_push(head_of(row));
    mark_unsaved(row);
    if (is_assignment(change)) std::copy_n(values + i * spec_.dim(), spec_.dim(), row);
  }
  if (change == Change::kGradient) optimize(spec_, ++steps, found_, values);
  if (change == Change::kDifference) {
    add_differences(values);
    steps = std::max(steps + 1, update.steps);
  }
  rows.settle();
  candidates.settle();
}

void Table::add_differences(const float* values) const {
  const std::size_t width = spec_.width();
  const std::size_t added = spec_.additive_width();
  for (float* row : found_) {
    if (row != nullptr) {
      for (std::size_t i = 0; i < added; ++i) row[i] += values[i];
      std::copy(values + added, values + width, row + added);
    }
    values += width;
  }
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
  candidates.keep_if([&](float* candidate) {
    RowHead& head = head_of(candidate);
    return survives(head) && head.count > 0 && rows.find(head.key()) == nullptr;
  });
  const std::size_t before = rows.size();
  rows.keep_if([&](float* row) {
    const bool stays = survives(head_of(row)) && head_of(row).count >= options.min_count;
    if (!stays) unsaved -= head_of(row).is_unsaved;
    return stays;
  });
  return before - rows.size();
}

}  // namespace convoy::ps
