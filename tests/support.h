#pragma once

#include <convoy/error.h>
#include <gmock/gmock.h>

#include <functional>
#include <string>

namespace convoy {

using testing::ElementsAre;
using testing::HasSubstr;

inline constexpr const char* kNoError = "(nothing was thrown)";

/// The message of the Error that `action` throws, or else kNoError.
inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return kNoError;
}

}  // namespace convoy
