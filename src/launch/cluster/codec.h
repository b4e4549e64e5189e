#pragma once

// The job's records as the store keeps them: JSON objects with a "version".

#include <string>

#include "membership/records.h"

namespace convoy::launch {

std::string encode(const membership::NodeRecord& record);
std::string encode(const membership::JobState& state);
std::string encode(const membership::Command& command);

/// These throw on another version, and on any text that Convoy would not have written.
membership::NodeRecord decode_record(const std::string& text);
membership::JobState decode_state(const std::string& text);
membership::Command decode_command(const std::string& text);

}  // namespace convoy::launch
