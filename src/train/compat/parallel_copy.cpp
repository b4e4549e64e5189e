#include "train/compat/parallel_copy.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>

#include "base/memory.h"

namespace convoy::train {

// at::parallel_for is inline, and uses one thread unless its caller is compiled with OpenMP.
// TensorIterator's loop is inside torch, so it uses torch's threads in any case.
void copy_in_parallel(std::byte* out, const std::byte* in, std::size_t bytes) {
  constexpr std::int64_t kLeastForAThread = std::int64_t{256} << 10;
  const auto count = static_cast<std::int64_t>(bytes);
  if (count <= kLeastForAThread) return copy_past_caches(out, in, bytes);
  at::Tensor target = at::from_blob(out, {count}, at::kByte);
  const at::Tensor source = at::from_blob(const_cast<std::byte*>(in), {count}, at::kByte);
  at::TensorIterator::unary_op(target, source)
      .for_each(
          [](char** data, const std::int64_t* /*strides*/, std::int64_t size,
             std::int64_t /*rows, always 1*/) {
            copy_past_caches(reinterpret_cast<std::byte*>(data[0]),
                             reinterpret_cast<const std::byte*>(data[1]), size);
          },
          kLeastForAThread);
}

}  // namespace convoy::train
