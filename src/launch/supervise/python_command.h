#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"

namespace convoy::launch {

/// A command that runs a Python script or module.
struct PythonCommand {
  /// With the interpreter first, also where the script names it in a `#!` line.
  std::vector<std::string> words;
  std::size_t script_index = 0;  ///< Of the script's path, or of `-m`.
};

/// Returns nothing for any other program, and for a Python that is given code to run or told to
/// ignore its environment.
std::optional<PythonCommand> as_python_command(std::vector<std::string> command,
                                               const Environment& environment);

}  // namespace convoy::launch
