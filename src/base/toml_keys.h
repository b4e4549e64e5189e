#pragma once

#include <string_view>

namespace convoy {

/// Throws, naming the line, if a key or a table's name in the TOML text has more than 16 dotted
/// parts. Call it before toml++, which recurses once for each part and would overflow the stack.
void check_toml_key_depth(std::string_view text);

}  // namespace convoy
