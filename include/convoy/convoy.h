#pragma once

#include <convoy/checkpointer.h>
#include <convoy/data_parallel.h>
#include <convoy/error.h>
#include <convoy/file_system.h>
#include <convoy/job.h>
#include <convoy/optimizer.h>
#include <convoy/ps.h>
#include <convoy/recompute.h>
#include <convoy/spawn.h>
