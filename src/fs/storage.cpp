#include "fs/storage.h"

#include "base/error.h"

namespace convoy::fs {

std::string join_path(const std::string& directory, std::string_view name) {
  return concat(directory, directory.empty() || directory.ends_with('/') ? "" : "/", name);
}

std::optional<std::string> read_whole(Storage& storage, const std::string& path,
                                      std::size_t limit) {
  std::string bytes;
  if (!storage.read(path, {0, limit + 1}, [&](std::string_view more) { bytes += more; })) {
    return std::nullopt;
  }
  if (bytes.size() > limit) fail_invalid(path, " is larger than the limit of ", limit, " bytes");
  return bytes;
}

}  // namespace convoy::fs
