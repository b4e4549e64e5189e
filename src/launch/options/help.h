#pragma once

#include <string>
#include <vector>

#include "launch/options/settings.h"

namespace convoy::launch {

std::string help_text(bool all);
std::string completion_script(const Setting& shell, const std::vector<std::string>& commands);

}  // namespace convoy::launch
