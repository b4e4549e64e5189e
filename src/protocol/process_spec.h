#pragma once

#include <string>
#include <vector>

#include "base/environment.h"
#include "base/fd.h"

namespace convoy::protocol {

/// How to start a process. The launcher sends it to the reaper or to the fork server. It
/// travels in a file, since it can be larger than a message. Each field there ends with a zero
/// byte: the CPUs between spaces, the number of the command's words, those words, and each
/// NAME=VALUE.
struct ProcessSpec {
  std::vector<std::string> command;
  Environment environment;
  std::vector<int> cpus;  ///< Empty: any.

  [[nodiscard]] Fd write() const;
  static ProcessSpec read(const Fd& file);
};

}  // namespace convoy::protocol
