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

}  // namespace convoy::collective
