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

std::optional<bool> has_bytes(Storage& storage, const std::string& path, std::string_view bytes) {
  std::string present;
  if (!storage.read(path, {0, bytes.size() + 1}, [&](std::string_view more) { present += more; })) {
    return std::nullopt;
  }
  return present == bytes;
}

}  // namespace convoy::fs
