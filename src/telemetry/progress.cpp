#include "telemetry/progress.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "protocol/channel.h"

namespace convoy::telemetry {

Progress& own_progress() {
  static auto* const page = [] {
    const Fd file(::memfd_create("convoy-progress", MFD_CLOEXEC));
    const bool is_made = file && ::ftruncate(file.get(), sizeof(Progress)) == 0;
    if (is_made) protocol::report(protocol::ProgressPage{}, {file.get()});
    return new std::shared_ptr(is_made ? map_progress(file) : std::make_shared<Progress>());
  }();
  return **page;
}

std::shared_ptr<Progress> map_progress(const Fd& file) {
  struct stat facts{};
  if (::fstat(file.get(), &facts) != 0 || facts.st_size != sizeof(Progress)) return nullptr;
  const Memory memory = map_file(file.get(), sizeof(Progress), Mapping::kShared);
  return {memory, reinterpret_cast<Progress*>(memory.get())};
}

}  // namespace convoy::telemetry
