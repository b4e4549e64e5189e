#include "protocol/process_spec.h"

#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "base/error.h"

namespace convoy::protocol {

Fd ProcessSpec::write() const {
  std::string bytes = concat(join(cpus, " "), '\0', command.size(), '\0');
  for (const std::string& word : command) bytes += word + '\0';
  for (const auto& [name, value] : environment) bytes += concat(name, '=', value, '\0');
  Fd file(::memfd_create("convoy-spawn", MFD_CLOEXEC));
  if (!file || !write_all(file.get(), bytes)) fail_errno("cannot describe a worker");
  return file;
}

ProcessSpec ProcessSpec::read(const Fd& file) {
  std::string bytes(std::max<off_t>(::lseek(file.get(), 0, SEEK_END), 0), '\0');
  if (::pread(file.get(), bytes.data(), bytes.size(), 0) < 0)
    fail_errno("cannot read a worker's description");
  std::istringstream fields(bytes);
  std::string field;
  ProcessSpec spec;
  std::getline(fields, field, '\0');
  for (const std::string& cpu : split(field, ' ')) spec.cpus.push_back(std::stoi(cpu));
  std::getline(fields, field, '\0');
  spec.command.resize(std::stoul(field));
  for (std::string& word : spec.command) std::getline(fields, word, '\0');
  while (std::getline(fields, field, '\0'))
    spec.environment[field.substr(0, field.find('='))] = field.substr(field.find('=') + 1);
  return spec;
}

}  // namespace convoy::protocol
