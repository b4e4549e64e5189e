#pragma once

#include <span>
#include <string>

namespace convoy {

/// `convoy checkpoint ...`. Returns the exit code.
int run_checkpoint_command(std::span<const std::string> words);

}  // namespace convoy
