#pragma once

#include <ATen/core/Tensor.h>

#include <vector>
#include "train/compat/annotations.h"
#include "train/compat/tensors.h"

namespace convoy::train {

/// What a checkpoint gets in place of a tensor that would otherwise count as equal on all ranks.
struct SaveOverride {
  at::Tensor values;
  /// If `whole_rows` is above 0, the values are only the rows from `first_row` on.
  std::int64_t first_row = 0;
  std::int64_t whole_rows = 0;
};

/// Lets a strategy change how tensors that it does not own are saved, whichever state or front end
/// holds them. An entry is keyed by the tensor's memory, and lasts until `clear` or destruction.
class SaveOverrides {
 public:
  void add(const at::Tensor& tensor, SaveOverride saved);
  void clear() { entries_.clear(); }
  /// Records the tensors' versions. An entry is ignored if its tensor is then changed in place,
  /// until the next call.
  void seal();

  static std::optional<SaveOverride> of(const at::Tensor& tensor);

 private:
  using Place = std::tuple<const void*, std::int64_t, std::int64_t>;
  struct Entry {
    c10::Storage memory;  ///< Keeps another tensor from reusing the address.
    SaveOverride saved;
    c10::VariableVersion version;
    std::optional<std::uint32_t> sealed_at;
  };

  static Place place_of(const at::Tensor& tensor) {
    return {storage_identity_of(tensor), tensor.storage_offset(), tensor.numel()};
  }

  Annotations<Entry, Place> entries_;
};

}  // namespace convoy::train
