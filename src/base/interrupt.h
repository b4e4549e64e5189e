#pragma once

#include <functional>

#include "base/clock.h"

namespace convoy {

/// A blocking wait wakes this often to look for an interrupt or a dead peer.
inline constexpr Duration kWaitSlice = 10ms;

/// Installs the function that every blocking wait calls once a slice. It cancels the wait by
/// throwing. Python runs its signal handlers there, which is how Ctrl-C gets through.
void set_interrupt_check(void (*check)());
void check_interrupt();

/// While this lives, the waits of the thread that made it also call `check`.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void check_interrupt();
  std::function<void()> check_;
  InterruptScope* outer_;
};

}  // namespace convoy
