#pragma once

#include <span>
#include <string>

namespace convoy {

/// `convoy serve`. Returns the exit code.
int run_serve_command(std::span<const std::string> words);

}  // namespace convoy
