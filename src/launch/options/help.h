#pragma once

#include <string>

#include "launch/options/settings.h"

namespace convoy::launch {

std::string help_text(bool all);
std::string completion_script(const Setting& shell);

}  // namespace convoy::launch
