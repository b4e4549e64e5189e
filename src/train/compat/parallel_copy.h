#pragma once

#include <cstddef>

namespace convoy::train {

/// `copy_past_caches`, divided among torch's threads.
void copy_in_parallel(std::byte* out, const std::byte* in, std::size_t bytes);

}  // namespace convoy::train
