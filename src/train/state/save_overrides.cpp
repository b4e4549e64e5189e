#include "train/state/save_overrides.h"

namespace convoy::train {

void SaveOverrides::add(const at::Tensor& tensor, SaveOverride saved) {
  entries_.add(place_of(tensor), {tensor.storage(), std::move(saved), version_counter_of(tensor)});
}

void SaveOverrides::seal() {
  entries_.update([](Entry& entry) { entry.sealed_at = entry.version.current_version(); });
}

std::optional<SaveOverride> SaveOverrides::of(const at::Tensor& tensor) {
  const std::optional<Entry> entry = Annotations<Entry, Place>::find(place_of(tensor));
  if (!entry || (entry->sealed_at && entry->sealed_at != entry->version.current_version()))
    return std::nullopt;
  return entry->saved;
}

}  // namespace convoy::train
