#pragma once

#include <string>
#include <string_view>

namespace convoy::checkpoint {

/// Whether `bytes`, which are whole elements of `dtype`, hold no NaN and no infinity.
bool is_finite(const std::string& dtype, std::string_view bytes);

}  // namespace convoy::checkpoint
