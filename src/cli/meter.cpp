#include "cli/meter.h"

#include <unistd.h>

#include "base/fd.h"
#include "base/memory.h"
#include "base/text.h"

namespace convoy {
namespace {
constexpr std::string_view kClearLine = "\r\033[K";
}

Meter::~Meter() {
  if (is_on_screen_) write_all(STDERR_FILENO, kClearLine);
}

void Meter::show(std::uint64_t bytes, std::uint64_t total) {
  if (Clock::now() < next_) return;
  is_on_screen_ = ::isatty(STDERR_FILENO) != 0;
  next_ = Clock::now() + (is_on_screen_ ? 100ms : 10s);
  write_all(STDERR_FILENO, concat(is_on_screen_ ? kClearLine : "", title_, ": ", size_text(bytes),
                                  " of ", size_text(total), is_on_screen_ ? "" : "\n"));
}

}  // namespace convoy
