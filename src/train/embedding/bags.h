#pragma once

#include <ATen/core/Tensor.h>

namespace convoy::train {

struct BagOptions {
  std::string mode;
  std::optional<std::int64_t> padding_idx;
  bool include_last_offset = false;
};

/// Throws unless `mode` is a valid mode for an embedding bag.
void check_bag_mode(const std::string& mode);

/// Reduces the result of a lookup of `keys` as torch's EmbeddingBag does.
at::Tensor reduce_bags(const at::Tensor& keys, const at::Tensor& rows,
                       const std::optional<at::Tensor>& offsets,
                       const std::optional<at::Tensor>& weights, const BagOptions& options);

}  // namespace convoy::train
