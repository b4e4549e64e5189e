#pragma once

#include <string>

#include "launch/spec/job_spec.h"

namespace convoy::launch {

/// Describes each process that this node would start, with the variables that Convoy sets for it.
/// It assumes that other nodes are like this one, and the ports are only examples.
std::string describe_processes(const JobSpec& spec);

/// One process in that form.
struct WorkerPlan;
std::string describe_process(const WorkerPlan& plan);

}  // namespace convoy::launch
