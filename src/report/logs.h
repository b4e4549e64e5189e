#pragma once

#include <functional>

#include "telemetry/history.h"

namespace convoy::report {

using Warn = std::function<void(const std::string&)>;

/// The event files in a log directory or in its convoy/. A file stands for itself.
std::vector<std::string> event_files_in(const std::string& path);

/// Reads on all cores. Throws, naming the file, if one cannot be read.
std::vector<telemetry::History> read_files(const std::vector<std::string>& files, const Warn& warn);

/// The same for what a user has named. Throws if a path has no events.
std::vector<telemetry::History> read_logs(const std::vector<std::string>& paths, const Warn& warn);

/// A log directory is used again and again. This keeps the nodes of one run, by default the last,
/// and of the runs whose checkpoints it has carried on from. Returns the ids of the other runs.
std::vector<std::string> keep_one_job(std::vector<telemetry::History>& nodes,
                                      const std::string& run = "");

}  // namespace convoy::report
