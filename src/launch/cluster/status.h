#pragma once

#include <string>

#include "launch/cluster/control.h"

namespace convoy::launch {

std::string status_text(const JobView& view);
std::string status_json(const JobView& view);

}  // namespace convoy::launch
