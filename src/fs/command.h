#pragma once

#include "base/clock.h"
#include "fs/storage.h"

namespace convoy::fs {

struct Command {
  std::vector<std::string> arguments;  ///< The first is the program's path.
  Environment environment;
  Source* input = nullptr;
  /// Takes the standard output, and returns false once it needs no more.
  std::function<bool(std::string_view)> output;
};

struct Ending {
  int wait_status = 0;  ///< 0 also where the command was ended because its output sufficed.
  std::string errors;   ///< The last MiB of the standard error.
};

/// Returns ": " and the start of the last line of a program's errors, or nothing if it printed
/// none.
std::string last_error_line(std::string_view errors);

/// Runs a program in a process group of its own, of which nothing is left when this returns or
/// throws. Throws a Fault if it cannot start, or neither reads, prints nor ends for `patience`.
/// If its input is cut short, even by the death of this process, it gets an error and no end of
/// file.
Ending run_command(const Command& command, Duration patience);

}  // namespace convoy::fs
