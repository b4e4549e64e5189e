#pragma once

// A Summary for a terminal.

#include "report/summary.h"

namespace convoy::report {

/// "0.25 s", "41.3 s", "12 min 5 s", "3 h 20 min", "7 d 2 h".
std::string duration_text(double seconds);

/// "waiting for data".
const char* title_of(TimeUse use);

std::string slow_rank_text(const Summary& summary, const SlowRank& slow);

/// What `convoy run` prints at the end. The last line has no newline.
std::string goodput_text(const Summary& summary);

/// What `convoy status` shows.
std::string progress_text(const Summary& summary);

/// Replaces control characters, so that text from other processes cannot control this terminal.
std::string printable(std::string text);

}  // namespace convoy::report
