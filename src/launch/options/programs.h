#pragma once

#include "base/environment.h"

namespace convoy::launch {

/// The executable file that `name` stands for: a path, or else on the PATH or in this directory.
std::optional<std::string> find_program(const std::string& name, const Environment& environment);

/// The Python that runs scripts. Throws if there is none.
std::string find_python(const Environment& environment);

}  // namespace convoy::launch
