#pragma once

#include <source_location>
#include <stdexcept>

#include "base/text.h"

/// Checks an invariant of Convoy's own code, also in a release build. It is not for users' input.
#define CONVOY_CHECK(condition) ((condition) ? void() : ::convoy::fail_check(#condition))

namespace convoy {

[[noreturn]] inline void fail_check(const char* condition,
                                    std::source_location at = std::source_location::current()) {
  const std::string_view file = at.file_name();
  throw std::logic_error(concat("a bug in Convoy: `", condition, "` is false in ",
                                file.substr(file.rfind('/') + 1), ':', at.line()));
}

}  // namespace convoy
