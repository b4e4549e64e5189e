#pragma once

#include <span>
#include <string>

namespace convoy {

/// `convoy report ...`. Returns the exit code.
int run_report_command(std::span<const std::string> words);

}  // namespace convoy
