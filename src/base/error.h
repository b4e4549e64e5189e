#pragma once

#include <convoy/error.h>

#include <cerrno>
#include <system_error>

#include "base/text.h"

namespace convoy {

template <typename... Parts>
[[noreturn]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

template <typename... Parts>
[[noreturn]] void fail_invalid(const Parts&... parts) {
  fail(ErrorKind::kInvalidArgument, parts...);
}

inline std::string errno_text(int code) { return std::generic_category().message(code); }

/// Reports the system call that has just failed.
template <typename... Parts>
[[noreturn]] void fail_errno(const Parts&... parts) {
  const int code = errno;
  fail(ErrorKind::kSystem, parts..., ": ", errno_text(code));
}

}  // namespace convoy
