#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace convoy {

/// What went wrong, and so what to do next.
enum class ErrorKind : std::uint8_t {
  kInvalidArgument,  ///< The call or its input is wrong. Correct it.
  kMismatch,         ///< Ranks or nodes disagree. Make them run the same program.
  kTimeout,          ///< A deadline passed. Find the stalled rank, or allow more time.
  kPeerLost,         ///< Another process is gone. Its own error is the cause.
  kSystem,           ///< The operating system or a service refused. The message says what.
  kNotFound,         ///< A file or directory that is needed does not exist.
  kExists,           ///< A file or directory is in the way. Delete it, or allow overwriting.
};

/// The exception that Convoy throws.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace convoy
