#include "launch/machine/oom.h"

#include <vector>

#include "base/fd.h"
#include "base/system.h"
#include "base/text.h"

namespace convoy::launch {

OomKills read_oom_kills(const std::string& root) {
  std::vector<std::string> files;
  for (const auto& directory : cgroup_directories("memory", root)) {
    files.push_back(directory + "/memory.events");
    files.push_back(directory + "/memory.oom_control");
  }
  files.push_back(root + "/proc/vmstat");
  for (const auto& file : files) {
    for (const auto& line : split(read_file(file).value_or(""), '\n')) {
      constexpr std::string_view kName = "oom_kill ";
      if (line.starts_with(kName))
        return {parse_integer(line.substr(kName.size())).value_or(0), file};
    }
  }
  return {};
}

}  // namespace convoy::launch
