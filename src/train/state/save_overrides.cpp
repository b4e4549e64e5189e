#include "train/state/save_overrides.h"

#include <map>
#include <mutex>

namespace convoy::train {
namespace {

struct SaveOverrideTable {
  using Place = std::tuple<const void*, std::int64_t, std::int64_t>;
  struct Entry {
    const SaveOverrides* owner;
    c10::Storage memory;  ///< Keeps another tensor from taking the place.
    SaveOverride saved;
    c10::VariableVersion version;
    std::optional<std::uint32_t> sealed_at;
  };

  static Place place_of(const at::Tensor& tensor) {
    return {tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(), tensor.numel()};
  }
  static SaveOverrideTable& instance() {
    static auto* const table = new SaveOverrideTable();  // Its users may outlive static objects.
    return *table;
  }

  std::mutex mutex;
  std::map<Place, Entry> entries;
};

}  // namespace

void SaveOverrides::add(const at::Tensor& tensor, SaveOverride saved) {
  SaveOverrideTable& table = SaveOverrideTable::instance();
  const std::scoped_lock lock(table.mutex);
  table.entries[SaveOverrideTable::place_of(tensor)] = {
      this, tensor.storage(), std::move(saved), tensor.unsafeGetTensorImpl()->version_counter()};
  is_empty_ = false;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
void SaveOverrides::clear() noexcept {
  if (std::exchange(is_empty_, true)) return;
  SaveOverrideTable& table = SaveOverrideTable::instance();
  decltype(table.entries) gone;  // Freed outside the lock, since that may take Python's.
  const std::scoped_lock lock(table.mutex);
  for (auto entry = table.entries.begin(); entry != table.entries.end();) {
    const auto here = entry++;
    if (here->second.owner == this) gone.insert(table.entries.extract(here));
  }
}

void SaveOverrides::seal() {
  if (is_empty_) return;
  SaveOverrideTable& table = SaveOverrideTable::instance();
  const std::scoped_lock lock(table.mutex);
  for (auto& [place, entry] : table.entries) {
    if (entry.owner == this) entry.sealed_at = entry.version.current_version();
  }
}

std::optional<SaveOverride> SaveOverrides::of(const at::Tensor& tensor) {
  SaveOverrideTable& table = SaveOverrideTable::instance();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.entries.find(SaveOverrideTable::place_of(tensor));
  if (found == table.entries.end()) return std::nullopt;
  const SaveOverrideTable::Entry& entry = found->second;
  if (entry.sealed_at && entry.sealed_at != entry.version.current_version()) return std::nullopt;
  return entry.saved;
}

}  // namespace convoy::train
