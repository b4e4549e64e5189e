#pragma once

// An empty value usually comes from a shell variable that was not set, as in --ips="$HOSTS".

#include "launch/options/settings.h"
#include "launch/spec/job_spec.h"

namespace convoy::launch {

/// Throws if one of these flags is empty, whether by a variable or otherwise.
void refuse_empty(const Settings& settings, const std::vector<std::string>& names);

/// Throws for an empty flag whose default would start another job than the user meant, or lose its
/// work. Any other empty flag takes its default, with a note.
void check_empty_values(const Settings& settings, JobSpec& spec);

}  // namespace convoy::launch
