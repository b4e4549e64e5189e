#include "launch/machine/devices.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/fd.h"
#include "base/text.h"

namespace convoy::launch {
namespace {

namespace fs = std::filesystem;

struct Family {
  std::string kind;
  std::string variable;
};

std::vector<fs::path> entries_of(const std::string& directory) {
  std::error_code ignored;
  return {fs::directory_iterator(directory, ignored), fs::directory_iterator()};
}

bool present(const std::string& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

int numa_node_of(const std::string& device_directory) {
  return static_cast<int>(
      parse_integer(read_file(device_directory + "/numa_node").value_or("")).value_or(-1));
}

/// By PCI address. A container sees all the host's GPUs in /proc, but only its own in /dev.
std::map<std::string, int> nvidia_cards(const std::string& root) {
  std::map<std::string, int> cards;
  for (const auto& card : entries_of(root + "/proc/driver/nvidia/gpus")) {
    for (const auto& line : split(read_file(card / "information").value_or(""), '\n')) {
      const auto fields = split(line, ':');
      if (fields.size() != 2 || fields[0] != "Device Minor") continue;
      if (!present(concat(root, "/dev/nvidia", fields[1]))) continue;
      const std::string address = card.filename();
      cards[address] = numa_node_of(concat(root, "/sys/bus/pci/devices/", address));
    }
  }
  return cards;
}

std::map<std::string, int> render_cards(const std::string& root, std::string_view vendor) {
  std::map<std::string, int> cards;
  for (const auto& node : entries_of(root + "/dev/dri")) {
    const std::string name = node.filename();
    const std::string device = concat(root, "/sys/class/drm/", name, "/device");
    if (name.starts_with("renderD") && trim(read_file(device + "/vendor").value_or("")) == vendor) {
      cards[name] = numa_node_of(device);
    }
  }
  return cards;
}

/// The NUMA node of each card of a kind.
std::vector<int> probe(const std::string& kind, const std::string& root) {
  std::map<std::string, int> cards;
  if (kind == "cuda") cards = nvidia_cards(root);
  if (kind == "rocm" && present(root + "/dev/kfd")) cards = render_cards(root, "0x1002");
  if (kind == "intel") cards = render_cards(root, "0x8086");
  std::vector<int> nodes;
  nodes.reserve(cards.size());
  for (const auto& [address, node] : cards) nodes.push_back(node);
  return nodes;
}

Devices from_labels(const Family& family, const std::string& list, const std::string& root) {
  Devices devices{family.kind, family.variable, split(list, ',')};
  // As in CUDA, the list ends at the first entry that names no device.
  devices.labels.erase(std::ranges::find_if(devices.labels,
                                            [](const std::string& label) {
                                              return label.empty() || label[0] == '-' ||
                                                     label == "NoDevFiles";
                                            }),
                       devices.labels.end());
  if (devices.labels.empty()) return {};
  const std::vector<int> nodes = probe(family.kind, root);
  for (const auto& label : devices.labels) {
    const auto index = static_cast<std::size_t>(parse_integer(label).value_or(-1));
    devices.numa_nodes.push_back(index < nodes.size() ? nodes[index] : -1);
  }
  return devices;
}

}  // namespace

Devices find_devices(const Environment& environment, const std::string& root) {
  std::vector<Family> families{{"cuda", "CUDA_VISIBLE_DEVICES"},
                               {"rocm", "HIP_VISIBLE_DEVICES"},
                               {"rocm", "ROCR_VISIBLE_DEVICES"},
                               {"xpu", "XPU_VISIBLE_DEVICES"},
                               {"intel", "ZE_AFFINITY_MASK"}};
  if (const auto plugin = lookup(environment, "PADDLE_XCCL_BACKEND")) {
    families.insert(families.begin(), {*plugin, upper_case(*plugin) + "_VISIBLE_DEVICES"});
  }
  bool hidden = false;
  for (const Family& family : families) {
    const auto list = environment.find(family.variable);
    if (list == environment.end() || list->second == "all") continue;
    Devices devices = from_labels(family, list->second, root);
    if (!devices.labels.empty()) return devices;
    hidden = true;
  }
  if (hidden) return {};
  for (const Family& family : families) {
    Devices devices{family.kind, family.variable, {}, probe(family.kind, root)};
    for (std::size_t i = 0; i < devices.numa_nodes.size(); ++i) devices.labels.push_back(concat(i));
    if (!devices.labels.empty()) return devices;
  }
  return {};
}

}  // namespace convoy::launch
