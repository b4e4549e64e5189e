#include "protocol/process_spec.h"

#include <sys/mman.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace convoy::protocol {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProcessSpec, command, environment, cpus)

Fd ProcessSpec::write() const {
  std::string bytes;
  nlohmann::json::to_msgpack(*this, bytes);
  Fd file(::memfd_create("convoy-spawn", MFD_CLOEXEC));
  if (!file || !write_all(file.get(), bytes)) fail_errno("cannot describe a worker");
  return file;
}

ProcessSpec ProcessSpec::read(const Fd& file) {
  std::string bytes(std::max<off_t>(::lseek(file.get(), 0, SEEK_END), 0), '\0');
  if (::pread(file.get(), bytes.data(), bytes.size(), 0) < 0)
    fail_errno("cannot read a worker's description");
  return nlohmann::json::from_msgpack(bytes);
}

}  // namespace convoy::protocol
