#pragma once

#include <span>

#include "collective/call.h"

namespace convoy::collective {

/// Combines `count` elements of all inputs, in their order, and writes the result to all outputs.
///
/// An output may be one of the inputs. Any alignment works. Half types accumulate in float32 and
/// round once, to nearest even. Integers wrap, and min and max pass a NaN on. The result does not
/// depend on the instruction set or on how a buffer is cut into calls.
void reduce(DataType type, ReduceOp op, std::span<const std::byte* const> inputs,
            std::span<std::byte* const> outputs, std::size_t count);

/// Internal to the kernels: a copy that is done in the same loop as a reduction of whole vectors.
struct Refill {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
};

struct PairStep {
  std::byte* own;   ///< One input, and the output.
  std::byte* slot;  ///< The other input.
  bool own_first;
  std::size_t count;
  const std::byte* refill;
  std::size_t refill_bytes;  ///< No more than the slot had.
};

/// Like `reduce` of two inputs, and in the same pass overwrites the slot with `refill`.
void reduce_and_refill(DataType type, ReduceOp op, const PairStep& step);

}  // namespace convoy::collective
