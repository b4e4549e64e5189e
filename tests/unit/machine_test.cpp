#include <filesystem>
#include <fstream>

#include "base/memory.h"
#include "base/system.h"
#include "base/text.h"
#include "launch/machine/cpus.h"
#include "launch/machine/devices.h"
#include "launch/machine/oom.h"
#include "support.h"

namespace convoy::launch {
namespace {

/// A folder that stands for the root of a machine with other hardware.
class Machine : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }
  void put(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << '\n';
  }
  void add_nvidia(const std::string& address, int minor, int numa_node, bool in_container) {
    put("/proc/driver/nvidia/gpus/" + address + "/information",
        concat("Model: \t H100\nDevice Minor: \t ", minor));
    put("/sys/bus/pci/devices/" + address + "/numa_node", concat(numa_node));
    if (in_container) put(concat("/dev/nvidia", minor), "");
  }
  /// 2 sockets of 2 NUMA nodes of 2 caches of 1 core. CPU i + 8 is the second thread of CPU i.
  std::vector<Cpu> sixteen_cpus() {
    std::vector<int> allowed;
    for (int id = 0; id < 16; ++id) {
      const std::string cpu = concat("/sys/devices/system/cpu/cpu", id);
      put(cpu + "/topology/thread_siblings_list", concat(id % 8, ',', id % 8 + 8));
      put(cpu + "/cache/index3/shared_cpu_list", concat(id % 8, ',', id % 8 + 8));
      put(cpu + "/topology/physical_package_id", concat(id % 8 / 4));
      put(concat(cpu, "/node", id % 8 / 2), "");
      allowed.push_back(id);
    }
    return read_cpus(allowed, root_);
  }

  std::string root_ = concat(testing::TempDir(), "convoy-", random_hex(8));
};

TEST_F(Machine, AContainerSeesOnlyItsOwnGpus) {
  add_nvidia("0000:17:00.0", 0, 0, false);
  add_nvidia("0000:65:00.0", 1, 0, true);
  add_nvidia("0000:ca:00.0", 2, 1, true);
  const Devices devices = find_devices({}, root_);
  EXPECT_EQ(devices.kind, "cuda");
  EXPECT_THAT(devices.labels, ElementsAre("0", "1"));
  EXPECT_THAT(devices.numa_nodes, ElementsAre(0, 1));
  EXPECT_THAT(find_devices({{"CUDA_VISIBLE_DEVICES", "1,GPU-a"}}, root_).numa_nodes,
              ElementsAre(1, -1));
  EXPECT_EQ(find_devices({{"CUDA_VISIBLE_DEVICES", "all"}}, root_).labels.size(), 2);
  EXPECT_EQ(find_devices({{"CUDA_VISIBLE_DEVICES", ""}}, root_).labels.size(), 0);
  EXPECT_EQ(find_devices({{"CUDA_VISIBLE_DEVICES", "-1"}}, root_).labels.size(), 0);
}

TEST_F(Machine, AmdAndIntelCardsAreFoundByTheirRenderNodes) {
  put("/dev/dri/renderD128", "");
  put("/sys/class/drm/renderD128/device/vendor", "0x8086");
  EXPECT_EQ(find_devices({}, root_).kind, "intel");
  put("/dev/kfd", "");
  put("/dev/dri/renderD129", "");
  put("/sys/class/drm/renderD129/device/vendor", "0x1002");
  EXPECT_EQ(find_devices({}, root_).variable, "HIP_VISIBLE_DEVICES");
}

TEST_F(Machine, EachNumaModeBindsNearTheDevice) {
  using Bindings = std::vector<std::vector<int>>;
  const auto cpus = sixteen_cpus();
  EXPECT_EQ(bind_to_numa(cpus, {3, 0}, NumaBinding::kNode),
            (Bindings{{6, 7, 14, 15}, {0, 1, 8, 9}}));
  EXPECT_EQ(bind_to_numa(cpus, {3}, NumaBinding::kSocket),
            (Bindings{{4, 5, 6, 7, 12, 13, 14, 15}}));
  EXPECT_EQ(bind_to_numa(cpus, {1, 1}, NumaBinding::kExclusive), (Bindings{{2, 10}, {3, 11}}));
  EXPECT_EQ(bind_to_numa(cpus, {1, 1, 1}, NumaBinding::kCoreComplex),
            (Bindings{{2, 10}, {3, 11}, {2, 10}}));
  EXPECT_EQ(bind_to_numa(cpus, {-1, -1}, NumaBinding::kNode),
            (Bindings{{0, 1, 8, 9}, {4, 5, 12, 13}}));
  EXPECT_THAT(error_of([&] { bind_to_numa(cpus, {1, 1, 1}, NumaBinding::kExclusive); }),
              HasSubstr("2 cores for 3 processes"));
}

TEST_F(Machine, ThreadsShareOutCoresWithinTheQuota) {
  const auto cpus = sixteen_cpus();
  EXPECT_EQ(threads_for_each(cpus, 16, 2), 4);
  EXPECT_EQ(threads_for_each(cpus, 4, 2), 2);
  EXPECT_EQ(threads_for_each(cpus, 16, 100), 1);
}

TEST_F(Machine, AQuotaOnAnyAncestorLimitsTheCpus) {
  put("/proc/self/cgroup", "0::/pods/job");
  put("/sys/fs/cgroup/pods/job/cpu.max", "max 100000");
  EXPECT_EQ(usable_cpu_count(root_), allowed_cpus().size());
  put("/sys/fs/cgroup/pods/cpu.max", "50000 100000");
  EXPECT_EQ(usable_cpu_count(root_), 1);
}

TEST_F(Machine, TheFirstVersionOfControlGroupsHasQuotasToo) {
  put("/proc/self/cgroup", "4:cpu,cpuacct:/docker/abc");
  put("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000");
  put("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(usable_cpu_count(root_), 1);
}

TEST_F(Machine, FilesThatAGroupBelowHasCachedCountAsAvailable) {
  put("/proc/meminfo", "MemAvailable:    1000 kB");
  put("/proc/self/cgroup", "5:memory:/job/task");
  put("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1000");
  put("/sys/fs/cgroup/memory/job/memory.usage_in_bytes", "990");
  put("/sys/fs/cgroup/memory/job/memory.stat",
      "inactive_file 0\nactive_file 0\ntotal_inactive_file 600\ntotal_active_file 100");
  EXPECT_EQ(available_memory(root_), 710);

  put("/proc/self/cgroup", "0::/job/task");
  put("/sys/fs/cgroup/job/memory.max", "1000");
  put("/sys/fs/cgroup/job/memory.current", "990");
  put("/sys/fs/cgroup/job/memory.stat", "inactive_file 300\nactive_file 100");
  EXPECT_EQ(available_memory(root_), 410);
}

TEST_F(Machine, OutOfMemoryKillsAreCountedInTheNearestControlGroup) {
  put("/proc/vmstat", "pgfault 1\noom_kill 9");
  EXPECT_EQ(read_oom_kills(root_).count, 9);
  put("/proc/self/cgroup", "0::/job");
  put("/sys/fs/cgroup/job/memory.events", "oom 5\noom_kill 2\noom_group_kill 0");
  EXPECT_EQ(read_oom_kills(root_).count, 2);
}

TEST(Memory, ACopyPastTheCachesIsExactAtAnyAlignment) {
  std::vector<std::byte> in(400);
  for (std::size_t at = 0; at < in.size(); ++at) in[at] = static_cast<std::byte>(at % 251 + 1);
  for (std::size_t offset = 0; offset < 70; ++offset) {
    for (const std::size_t bytes : {0, 1, 63, 64, 65, 300}) {
      std::vector<std::byte> out(in.size());
      std::vector<std::byte> expected(in.size());
      copy_past_caches(out.data() + offset, in.data() + 3, bytes);
      std::copy_n(in.data() + 3, bytes, expected.data() + offset);
      EXPECT_EQ(out, expected);
    }
  }
}

}  // namespace
}  // namespace convoy::launch
