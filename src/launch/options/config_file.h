#pragma once

#include <string>

#include "launch/options/settings.h"

namespace convoy::launch {

/// Adds a TOML file's keys, which are the names of flags.
void read_config_file(const std::string& path, Settings& settings);

/// `tuner_run_mode` from the JSON file of --auto_parallel_config.
std::string read_tuner_mode(const std::string& path);

}  // namespace convoy::launch
