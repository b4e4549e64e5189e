#pragma once

#include <string>

#include "launch/options/settings.h"

namespace convoy::launch {

/// The text of a file that a person wrote, as UTF-8 without a byte order mark. It may be UTF-16, as
/// Windows saves it, and at most 1 MiB. `what` names the file's purpose in errors.
std::string read_text_file(const std::string& path, const std::string& what);

/// Adds a TOML file's keys, which are the names of flags.
void read_config_file(const std::string& path, Settings& settings);

/// `tuner_run_mode` from the JSON file of --auto_parallel_config.
std::string read_tuner_mode(const std::string& path);

}  // namespace convoy::launch
