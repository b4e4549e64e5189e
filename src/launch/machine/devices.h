#pragma once

#include <string>
#include <vector>

#include "base/environment.h"

namespace convoy::launch {

/// The accelerators that workers may use.
struct Devices {
  std::string kind;      ///< "cuda", "rocm", "xpu", "intel", a Paddle plug-in's name, or empty.
  std::string variable;  ///< The visibility variable, such as CUDA_VISIBLE_DEVICES.
  std::vector<std::string> labels;
  std::vector<int> numa_nodes;  ///< By position; -1 where unknown.
};

/// Trusts a visibility variable without looking for the hardware, as Paddle does. Without one, it
/// reads /dev, /proc and /sys under `root`, and loads no driver.
Devices find_devices(const Environment& environment, const std::string& root = "");

}  // namespace convoy::launch
