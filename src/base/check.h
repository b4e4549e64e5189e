#pragma once

#include <stdexcept>

#include "base/text.h"

/// Checks an invariant of Convoy's own code, also in a release build. It is not for users' input.
#define CONVOY_CHECK(condition) \
  ((condition) ? void() : ::convoy::fail_check(#condition, __FILE__, __LINE__))

namespace convoy {

[[noreturn]] inline void fail_check(const char* condition, std::string_view file, int line) {
  throw std::logic_error(concat("a bug in Convoy: `", condition, "` is false in ",
                                file.substr(file.rfind('/') + 1), ':', line));
}

}  // namespace convoy
