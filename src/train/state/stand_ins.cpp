#include "train/state/stand_ins.h"

#include <map>
#include <mutex>

namespace convoy::train {
namespace {

struct StandInTable {
  using Place = std::tuple<const void*, std::int64_t, std::int64_t>;
  struct Entry {
    const StandIns* owner;
    c10::Storage memory;  ///< Keeps another tensor from taking the place.
    StandIn stand_in;
    c10::VariableVersion version;
    std::optional<std::uint32_t> sealed_at;
  };

  static Place place_of(const at::Tensor& tensor) {
    return {tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(), tensor.numel()};
  }
  static StandInTable& instance() {
    static auto* const table = new StandInTable();  // Its users may outlive static objects.
    return *table;
  }

  std::mutex mutex;
  std::map<Place, Entry> entries;
};

}  // namespace

void StandIns::add(const at::Tensor& tensor, StandIn stand_in) {
  StandInTable& table = StandInTable::instance();
  const std::scoped_lock lock(table.mutex);
  table.entries[StandInTable::place_of(tensor)] = {this, tensor.storage(), std::move(stand_in),
                                                   tensor.unsafeGetTensorImpl()->version_counter()};
  is_empty_ = false;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
void StandIns::clear() noexcept {
  if (std::exchange(is_empty_, true)) return;
  StandInTable& table = StandInTable::instance();
  decltype(table.entries) gone;  // Freed outside the lock, since that may take Python's.
  const std::scoped_lock lock(table.mutex);
  for (auto entry = table.entries.begin(); entry != table.entries.end();) {
    const auto here = entry++;
    if (here->second.owner == this) gone.insert(table.entries.extract(here));
  }
}

void StandIns::seal() {
  if (is_empty_) return;
  StandInTable& table = StandInTable::instance();
  const std::scoped_lock lock(table.mutex);
  for (auto& [place, entry] : table.entries) {
    if (entry.owner == this) entry.sealed_at = entry.version.current_version();
  }
}

std::optional<StandIn> StandIns::of(const at::Tensor& tensor) {
  StandInTable& table = StandInTable::instance();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.entries.find(StandInTable::place_of(tensor));
  if (found == table.entries.end()) return std::nullopt;
  const StandInTable::Entry& entry = found->second;
  if (entry.sealed_at && entry.sealed_at != entry.version.current_version()) return std::nullopt;
  return entry.stand_in;
}

}  // namespace convoy::train
