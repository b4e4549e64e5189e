#include "train/embedding/prefetches.h"

#include <ATen/ops/empty.h>

#include "ps/client_state.h"

namespace convoy::train {
namespace {

/// Well below the limit on a frame, which holds for all tables of a round trip together.
constexpr std::size_t kBytesInARoundTrip = std::size_t{64} << 20;

using PullsWithRows = std::vector<std::pair<Pull, at::Tensor>>;

at::Tensor empty_rows_for(const Pull& pull) {
  std::vector<std::int64_t> shape = pull.keys.sizes().vec();
  shape.push_back(pull.dim);
  return at::empty(shape, at::TensorOptions(at::kCPU).dtype(at::kFloat));
}

void fetch_rows(const ps::Client& client, const PullsWithRows& pulls) {
  std::vector<ps::Client::Lookup> lookups;
  std::size_t bytes = 0;
  for (const auto& [pull, rows] : pulls) {
    const std::size_t more = rows.nbytes() + pull.keys.nbytes();
    if (bytes + more > kBytesInARoundTrip) {
      client.pull(std::exchange(lookups, {}));
      bytes = 0;
    }
    lookups.push_back({pull.table, span_of<ps::Key>(pull.keys), span_of<float>(rows), pull.create});
    bytes += more;
  }
  client.pull(lookups);
}

}  // namespace

void Prefetches::add(std::vector<Pull> pulls, bool waits) {
  for (const Pull& pull : pulls) {
    const auto is_of_table = [&](const Entry& other) { return other.pull.table == pull.table; };
    if (std::cmp_greater_equal(std::ranges::count_if(entries_, is_of_table), kMaxForATable))
      entries_.erase(std::ranges::find_if(entries_, is_of_table));
  }
  std::vector<Entry*> starting;
  for (Pull& pull : pulls) {
    Entry& added = entries_.emplace_back(Entry{std::move(pull)});
    if (!waits || !added.pull.create) starting.push_back(&added);
  }
  start_together(starting);
}

void Prefetches::start(bool all) {
  std::vector<Entry*> starting;
  for (Entry& entry : entries_) {
    if (all || !entry.arrived.valid()) starting.push_back(&entry);
  }
  start_together(starting);
}

void Prefetches::start_together(const std::vector<Entry*>& entries) {
  if (entries.empty()) return;
  PullsWithRows pulls;
  for (Entry* entry : entries) {
    entry->rows = pulls.emplace_back(entry->pull, empty_rows_for(entry->pull)).second;
    entry->changes = client_.state().changes;
  }
  const std::shared_future<void> arrived =
      std::async(std::launch::async, fetch_rows, client_, std::move(pulls));
  for (Entry* entry : entries) entry->arrived = arrived;
}

std::function<at::Tensor()> Prefetches::take(const Pull& pull) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& other) {
    return other.pull.table == pull.table && other.pull.create == pull.create &&
           other.pull.keys.equal(pull.keys);
  });
  if (found != entries_.end()) {
    // An optimizer that accumulates gradients pushes nothing between two batches.
    if (!found->arrived.valid()) start(false);
    const Entry entry = std::move(*found);
    entries_.erase(found);
    if (entry.changes == client_.state().changes) {
      return [entry] {
        entry.arrived.get();
        return entry.rows;
      };
    }
  }
  return [client = client_, pull] {
    const PullsWithRows one{{pull, empty_rows_for(pull)}};
    fetch_rows(client, one);
    return one[0].second;
  };
}

}  // namespace convoy::train
