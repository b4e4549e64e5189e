#include "base/interrupt.h"

#include <atomic>
#include <utility>

namespace convoy {
namespace {
std::atomic<void (*)()> installed_check{nullptr};
thread_local InterruptScope* innermost = nullptr;
}  // namespace

void set_interrupt_check(void (*check)()) { installed_check = check; }

void check_interrupt() {
  if (const auto check = installed_check.load()) check();
  for (const InterruptScope* scope = innermost; scope != nullptr; scope = scope->outer_)
    scope->check_();
}

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

}  // namespace convoy
