#pragma once

#include "checkpoint/reading.h"

namespace convoy::checkpoint {

/// Writes a checkpoint's model as one plain safetensors file, with the keys of its `state_dict`.
/// `key` says which entry of the state is the model; see `entries_under`. A tied tensor is written
/// under each of its names. `progress` is called with the bytes done and the total. Returns a
/// warning for each way in which the file is not the whole model.
std::vector<std::string> export_model(
    const Reading& reading, const std::string& key, const fs::Location& file,
    const std::function<void(std::uint64_t, std::uint64_t)>& progress);

}  // namespace convoy::checkpoint
