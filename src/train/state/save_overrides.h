#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace convoy::train {

/// What a checkpoint gets in place of a tensor that would otherwise count as equal on all ranks.
struct SaveOverride {
  at::Tensor values;
  /// If `whole_rows` is above 0, the values are only the rows from `first_row` on.
  std::int64_t first_row = 0;
  std::int64_t whole_rows = 0;
};

/// Lets a strategy say how tensors are saved that it does not own, in whichever state and language
/// they stand. An entry goes by the tensor's memory, and lasts until `clear` or this object's end.
class SaveOverrides {
 public:
  SaveOverrides() = default;
  SaveOverrides(const SaveOverrides&) = delete;
  SaveOverrides& operator=(const SaveOverrides&) = delete;
  ~SaveOverrides() { clear(); }

  void add(const at::Tensor& tensor, SaveOverride saved);
  void clear() noexcept;
  /// Entries lapse if their tensor is changed in place after this call, and before the next.
  void seal();

  static std::optional<SaveOverride> of(const at::Tensor& tensor);

 private:
  bool is_empty_ = true;
};

}  // namespace convoy::train
