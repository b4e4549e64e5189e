#include "launch/machine/cpus.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/error.h"
#include "base/fd.h"

namespace convoy::launch {
namespace {

/// The number that a file starts with. For a list of CPUs that is the lowest.
int first_number(const std::string& path, int fallback) {
  const std::string text = read_file(path, 16).value_or("");
  return static_cast<int>(
      parse_integer(text.substr(0, text.find_first_not_of("0123456789"))).value_or(fallback));
}

std::vector<int> distinct(const std::vector<Cpu>& cpus, int Cpu::* group) {
  std::set<int> values;
  for (const Cpu& cpu : cpus) values.insert(cpu.*group);
  return {values.begin(), values.end()};
}

std::vector<Cpu> within(std::vector<Cpu> cpus, int Cpu::* group, int low, int high) {
  std::erase_if(cpus, [&](const Cpu& cpu) { return cpu.*group < low || cpu.*group > high; });
  return cpus;
}

/// The CPUs of the process that is number `turn` of the `sharing` on the NUMA node `home`.
std::vector<Cpu> choose(const std::vector<Cpu>& all, int home, std::size_t turn,
                        std::size_t sharing, NumaBinding mode) {
  std::vector<Cpu> near = within(all, &Cpu::numa_node, home, home);
  if (near.empty()) {
    fail_invalid("--numa-binding: this job may use no CPU of NUMA node ", home,
                 ", where a device is");
  }
  if (mode == NumaBinding::kSocket)
    return within(all, &Cpu::socket, near[0].socket, near[0].socket);
  if (mode == NumaBinding::kCoreComplex) {
    const std::vector<int> caches = distinct(near, &Cpu::cache);
    return within(near, &Cpu::cache, caches[turn % caches.size()], caches[turn % caches.size()]);
  }
  if (mode != NumaBinding::kExclusive) return near;
  const std::vector<int> cores = distinct(near, &Cpu::core);
  if (cores.size() < sharing) {
    fail_invalid("--numa-binding exclusive: NUMA node ", home, " has ", cores.size(), " cores for ",
                 sharing, " processes");
  }
  return within(near, &Cpu::core, cores[turn * cores.size() / sharing],
                cores[(turn + 1) * cores.size() / sharing - 1]);
}

}  // namespace

std::vector<Cpu> read_cpus(const std::vector<int>& allowed, const std::string& root) {
  std::vector<Cpu> cpus;
  for (const int id : allowed) {
    const std::string directory = concat(root, "/sys/devices/system/cpu/cpu", id);
    Cpu cpu{.id = id,
            .core = first_number(directory + "/topology/thread_siblings_list", id),
            .cache = first_number(directory + "/cache/index3/shared_cpu_list", 0),
            .socket = first_number(directory + "/topology/physical_package_id", 0)};
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(directory, ignored)) {
      const std::string name = entry.path().filename();
      if (!name.starts_with("node")) continue;
      cpu.numa_node = static_cast<int>(parse_integer(name.substr(4)).value_or(0));
    }
    cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<std::vector<int>> bind_to_numa(const std::vector<Cpu>& cpus, std::vector<int> homes,
                                           NumaBinding mode) {
  std::vector<std::vector<int>> bindings(homes.size());
  if (mode == NumaBinding::kNone) return bindings;
  const std::vector<int> nodes = distinct(cpus, &Cpu::numa_node);
  for (std::size_t i = 0; i < homes.size(); ++i) {
    if (homes[i] < 0) homes[i] = nodes[i * nodes.size() / homes.size()];
  }
  std::map<int, std::size_t> turns;
  for (std::size_t i = 0; i < homes.size(); ++i) {
    const auto sharing = static_cast<std::size_t>(std::ranges::count(homes, homes[i]));
    bindings[i] = distinct(choose(cpus, homes[i], turns[homes[i]]++, sharing, mode), &Cpu::id);
  }
  return bindings;
}

int threads_for_each(const std::vector<Cpu>& cpus, int usable, int processes) {
  const auto cores = static_cast<int>(distinct(cpus, &Cpu::core).size());
  return std::max(1, std::min(cores, usable) / std::max(1, processes));
}

}  // namespace convoy::launch
