#pragma once

#include <string>

#include "launch/spec/job_spec.h"

namespace convoy::launch {

/// Each process that this node would start, with the variables that Convoy sets for it. Other nodes
/// are taken to be like this one, and ports are examples.
std::string describe_processes(const JobSpec& spec);

/// One process in that form.
struct WorkerPlan;
std::string describe_process(const WorkerPlan& plan);

}  // namespace convoy::launch
