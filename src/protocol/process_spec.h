#pragma once

#include <string>
#include <vector>

#include "base/environment.h"
#include "base/fd.h"

namespace convoy::protocol {

/// How to start a process. The launcher sends it to the reaper or to the fork server's spare. It
/// travels in a file, since it can be larger than a message and its texts need not be UTF-8.
struct ProcessSpec {
  std::vector<std::string> command;
  Environment environment;
  std::vector<int> cpus;  ///< Empty: any.

  [[nodiscard]] Fd write() const;
  static ProcessSpec read(const Fd& file);
};

}  // namespace convoy::protocol
