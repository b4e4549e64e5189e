#pragma once

#include <mutex>
#include <set>
#include <string>

#include "base/system.h"
#include "base/text.h"

namespace convoy {

/// Prints a warning, unless this process has printed the same text before.
template <typename... Parts>
void warn_once(const Parts&... parts) {
  static auto* const printed = new std::set<std::string>();  // Hooks may outlive static objects.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto [text, is_new] = printed->insert(concat("warning: ", parts...));
  if (is_new) notify(*text);
}

}  // namespace convoy
