#pragma once

#include <vector>

#include <cstdint>
#include <string>

namespace convoy::launch {

enum class NumaBinding : std::uint8_t { kNone, kNode, kSocket, kExclusive, kCoreComplex };

/// A logical CPU, with the ids of the core, cache, NUMA node and socket that it belongs to.
struct Cpu {
  int id = 0;
  int core = 0;
  int cache = 0;  ///< The last level.
  int numa_node = 0;
  int socket = 0;
};

/// The `allowed` CPUs, as /sys under `root` describes them.
std::vector<Cpu> read_cpus(const std::vector<int>& allowed, const std::string& root = "");

/// Returns the CPUs of each process. `homes` holds the NUMA node of each process's device;
/// processes with -1 are spread evenly over the NUMA nodes. The modes are torchrun's.
std::vector<std::vector<int>> bind_to_numa(const std::vector<Cpu>& cpus, std::vector<int> homes,
                                           NumaBinding mode);

/// Returns how many threads each of `processes` should use. A core counts once, since a second
/// thread on it slows arithmetic down. `usable` is the limit that affinity and quotas set.
int threads_for_each(const std::vector<Cpu>& cpus, int usable, int processes);

}  // namespace convoy::launch
