#include "base/interrupt.h"

#include <atomic>

namespace convoy {
namespace {
std::atomic<void (*)()> installed_check{nullptr};
}

void set_interrupt_check(void (*check)()) { installed_check = check; }

void check_interrupt() {
  if (const auto check = installed_check.load()) check();
}

}  // namespace convoy
