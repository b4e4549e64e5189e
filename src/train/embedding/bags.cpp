#include "train/embedding/bags.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_bag.h>

#include "base/error.h"
#include "train/embedding/table_gradients.h"

namespace convoy::train {
namespace {

/// In the order of torch's numbers for them.
constexpr std::array<std::string_view, 3> kBagModes{"sum", "mean", "max"};

}  // namespace

void check_bag_mode(const std::string& mode) {
  if (std::ranges::count(kBagModes, mode) == 0)
    fail_invalid("a bag's mode must be sum, mean or max, not '", mode, '\'');
}

at::Tensor reduce_bags(const at::Tensor& keys, const at::Tensor& rows,
                       const std::optional<at::Tensor>& offsets,
                       const std::optional<at::Tensor>& weights, const BagOptions& options) {
  if (rows.dim() != (offsets ? 2 : 3))
    fail_invalid("bags are the rows of a matrix of keys, or a vector of keys with offsets");
  if (weights && options.mode != "sum") fail_invalid("per_sample_weights need the mode sum");
  if (weights && weights->sizes() != keys.sizes())
    fail_invalid("per_sample_weights need the shape of the keys");
  const at::Tensor flat = rows.flatten(0, -2);
  const at::TensorOptions integers = rows.options().dtype(at::kLong);
  const at::Tensor starts =
      offsets ? offsets->to(integers) : at::arange(rows.size(0), integers).mul(rows.size(1));
  const bool has_last = offsets && options.include_last_offset;
  if (has_last && (starts.numel() == 0 || starts[-1].item<std::int64_t>() != flat.size(0)))
    fail_invalid("with include_last_offset, the last offset must be the number of keys");

  // Torch leaves out one index, so all padding takes that of the first.
  at::Tensor indices = at::arange(flat.size(0), integers);
  std::optional<std::int64_t> padding;
  if (options.padding_idx) {
    const at::Tensor is_padding = keys_on_host(keys).flatten().eq(*options.padding_idx);
    if (const at::Tensor places = is_padding.nonzero(); places.numel() > 0) {
      padding = places[0].item<std::int64_t>();
      indices.masked_fill_(is_padding.to(indices.device()), *padding);
    }
  }
  return std::get<0>(at::embedding_bag(
      flat, indices, starts, false, std::ranges::find(kBagModes, options.mode) - kBagModes.begin(),
      false, weights ? std::optional(weights->flatten()) : std::nullopt, has_last, padding));
}

}  // namespace convoy::train
