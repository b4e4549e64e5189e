#pragma once

// A `shrink` that the script calls after a loop is not in the loop's last checkpoint, so a job that
// is resumed with more epochs would get the dropped rows back. Such calls are therefore logged
// beside the checkpoint, and a resumed job repeats them before it trains further.
//
// Saving the shrunk tables instead would be wrong for a finished job that is started again: its
// script shrinks them a second time, and rows would expire early.

#include <cstdint>
#include <string>

namespace convoy::train {

/// From now on, this trainer's shrinks are logged as following the checkpoint of `step`. It
/// deletes the log of an earlier run.
void log_shrinks(const std::string& directory, std::int64_t step);
void stop_logging_shrinks();

/// All trainers call it together, after they have loaded the checkpoint of `step`.
void repeat_logged_shrinks(const std::string& directory, std::int64_t step);

}  // namespace convoy::train
