#pragma once

#include <cstdint>
#include <string>

namespace convoy::launch {

/// The kernel's count of processes that it killed for lack of memory.
struct OomKills {
  std::int64_t count = 0;
  std::string source;  ///< The file that was read: this control group's, or else the machine's.
};

OomKills read_oom_kills(const std::string& root = "");

}  // namespace convoy::launch
