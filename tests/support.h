#pragma once

#include <convoy/error.h>
#include <gmock/gmock.h>

#include <functional>
#include <string>

namespace convoy {

using testing::ElementsAre;
using testing::HasSubstr;

/// The message of the Error that `action` throws, or else a text that no test expects.
inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace convoy
