#pragma once

#include <functional>
#include <stdexcept>

#include "net/loop.h"

namespace convoy {

/// Runs the loop until `done` holds.
inline void run_until(net::Loop& loop, const std::function<bool()>& done) {
  const TimePoint deadline = Clock::now() + 60s;
  net::Timer look(loop);
  while (!done()) {
    if (Clock::now() > deadline) throw std::runtime_error("the awaited event did not come");
    look.after(1ms, [&] { loop.stop(); });
    loop.run();
  }
}

}  // namespace convoy
