#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace convoy::launch {

inline constexpr std::size_t kMaxListedNodes = 65536;

/// Expands Slurm's notation: "a,gpu[08-10,15]" is a, gpu08, gpu09, gpu10 and gpu15. A name may hold
/// several brackets. Throws on anything else, on a name over 253 bytes, and beyond the limit.
std::vector<std::string> expand_node_list(std::string_view list);

}  // namespace convoy::launch
