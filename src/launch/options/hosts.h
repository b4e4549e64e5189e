#pragma once

// Jobs whose nodes are known in advance: from a scheduler, or from lists that the user gave.

#include "launch/options/settings.h"
#include "launch/spec/job_spec.h"

namespace convoy::launch {

/// Defaults for the node count, this node's rank and the store. A flag overrides each of them.
struct KnownNodes {
  int count = 0;
  int rank = -1;
  net::Endpoint master;
  std::string job_id;
};

/// Under srun, where each task is one launcher.
std::optional<KnownNodes> nodes_from_slurm(JobSpec& spec);

/// From Paddle's lists of all endpoints, which a cluster sets in place of flags.
std::optional<KnownNodes> nodes_from_paddle_cloud(const JobSpec& spec);

/// From --ips. It also sets the address and the fixed ports.
KnownNodes nodes_from_ips(const Setting& ips, const Settings& settings, JobSpec& spec);

/// From --servers and --trainers. It also sets this node's share of them, and its address.
KnownNodes nodes_from_endpoints(const Settings& settings, JobSpec& spec);

}  // namespace convoy::launch
