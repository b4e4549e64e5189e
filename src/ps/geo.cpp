#include "ps/geo.h"

#include "ps/kernels.h"

namespace convoy::ps {

std::vector<float*> Geo::copies_of(const Spec& spec, Keys keys) {
  Rows& rows = tables_.try_emplace(spec.name(), spec, budget_).first->second.rows;
  std::vector<float*> found;
  std::vector<Key> missing;
  missing.reserve(rows.find(keys, found));
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == nullptr) missing.push_back(keys[i]);
  }
  if (missing.empty()) return found;

  budget_.require(rows.bytes_for(missing.size(), spec.name()), spec.name());
  const std::size_t width = spec.width();
  std::vector<float> fetched(missing.size() * width);
  router_.pull({&spec, missing, Columns::kBoth, true, fetched.data()});
  const float* next = fetched.data();
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (found[i] != nullptr) continue;
    found[i] = rows.add(keys[i]);
    std::copy_n(next, width, std::copy_n(next, width, found[i]));
    next += width;
  }
  rows.settle();
  return found;
}

void Geo::pull(const Spec& spec, Keys keys, bool create, float* out) {
  if (create) {
    KeySet set;
    set.index(keys);
    return spread(set.places(), copies_of(spec, set.unique()).data(), spec.dim(), out);
  }
  router_.pull({&spec, keys, Columns::kWeights, false, out});
  const auto table = tables_.find(spec.name());
  if (table == tables_.end()) return;
  std::vector<float*> found;
  table->second.rows.find(keys, found);
  gather(found, 0, spec.dim(), out);
}

void Geo::push(const Batches& gradients, double rate_factor) {
  struct Ready {
    const Batch* batch;
    std::vector<float> sums;
    std::vector<float*> rows;
  };
  std::vector<Ready> all;
  all.reserve(gradients.size());
  for (const auto& [name, batch] : gradients) {
    KeySet set;
    set.index(batch.keys);
    std::vector<float> sums(set.unique().size() * batch.spec->dim());
    sum_by_key(set, batch.keys, batch.values, batch.spec->dim(), sums.data());
    batch.spec->check_finite(sums);
    all.push_back({&batch, std::move(sums), copies_of(*batch.spec, set.unique())});
  }
  for (const auto& [batch, sums, rows] : all) {
    std::int64_t& steps = steps_[batch->spec->name()];
    steps = std::max(steps, batch->steps) + 1;
    optimize(*batch->spec, steps, rate_factor, rows, sums.data());
    for (float* row : rows) head_of(row).is_unsaved = 1;
  }
  ++steps_since_exchange_;
}

void Geo::exchange(int trainers, int staleness) {
  // Forgotten first: if the answer is lost for good, the differences must not be sent again.
  const std::map<std::string, Copies> tables = std::exchange(tables_, {});
  if (std::exchange(steps_since_exchange_, 0) == 0) return;
  std::map<std::string, std::pair<std::vector<Key>, std::vector<float>>> changes;
  std::size_t bytes = 0;
  const auto send = [&](Pace pace) {
    Batches batches;
    for (const auto& [name, change] : changes)
      batches[name] = {&tables.at(name).spec, {change.first}, {change.second.data()}, steps_[name]};
    router_.push({Change::kDifference, pace, staleness}, batches);
    changes.clear();
    bytes = 0;
  };
  for (const auto& [name, copies] : tables) {
    const std::size_t width = copies.spec.width();
    for (std::size_t number = 0; number < copies.rows.size(); ++number) {
      float* row = copies.rows.at(number);
      if (head_of(row).is_unsaved == 0) continue;
      // The rows of many batches need not fit one frame.
      if (bytes > kMaxFrameBytes / 16) send(Pace::kNobody);
      for (std::size_t i = 0; i < copies.spec.additive_width(); ++i)
        row[i] = (row[i] - row[width + i]) / static_cast<float>(trainers);
      auto& [keys, values] = changes[name];
      keys.push_back(head_of(row).key());
      values.insert(values.end(), row, row + width);
      bytes += sizeof(Key) + width * sizeof(float);
    }
  }
  send(Pace::kSlowest);
}

void Geo::forget() {
  tables_.clear();
  steps_.clear();
  steps_since_exchange_ = 0;
}

}  // namespace convoy::ps
