#pragma once

#include "launch/spec/job_spec.h"

namespace convoy::launch {

/// Runs this node's part of the job to its end, and returns the exit code. The process must not
/// have started a thread yet.
int run_job(const JobSpec& spec);

}  // namespace convoy::launch
