#pragma once

#include <string>

#include "base/clock.h"

namespace convoy {

/// Shows on stderr how far long work has come: in place on a terminal, and else a line now and
/// then. Work that is over within a second shows nothing.
class Meter {
 public:
  explicit Meter(std::string title) : title_(std::move(title)) {}
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  void show(std::uint64_t bytes, std::uint64_t total);

 private:
  std::string title_;
  TimePoint next_ = Clock::now() + 1s;
  bool is_on_screen_ = false;
};

}  // namespace convoy
