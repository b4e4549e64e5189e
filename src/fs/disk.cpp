#include "fs/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace convoy::fs {

Fd Disk::create(const std::string& path) {
  return Fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
}

bool Disk::append(int file, std::string_view bytes) {
  const off_t start = ::lseek(file, 0, SEEK_CUR);
  if (!write_all(file, bytes)) return false;
  // The device works on these bytes while the next are copied. Any error shows again in `sync`.
  ::sync_file_range(file, start, static_cast<off_t>(bytes.size()), SYNC_FILE_RANGE_WRITE);
  return true;
}

bool Disk::sync(int file) { return ::fsync(file) == 0; }

bool Disk::sync_directory(const std::string& path) {
  const Fd directory(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems have no such operation, and commit each name as it is made.
  return directory && (::fsync(directory.get()) == 0 || errno == EINVAL || errno == ENOTSUP);
}

bool Disk::make_directory(const std::string& path) { return ::mkdir(path.c_str(), 0777) == 0; }

bool Disk::rename(const std::string& from, const std::string& to, bool replace) {
  if (replace) return ::rename(from.c_str(), to.c_str()) == 0;
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return true;
  if (errno != EINVAL && errno != ENOSYS) return false;
  // NFS has no such flag, but link() fails there if the target exists.
  if (::link(from.c_str(), to.c_str()) == 0) return ::unlink(from.c_str()) == 0;
  if (errno == EEXIST) return false;
  // Directories cannot be hard-linked, and some FUSE file systems have no hard links.
  const bool is_taken = ::access(to.c_str(), F_OK) == 0;
  errno = EEXIST;
  return !is_taken && ::rename(from.c_str(), to.c_str()) == 0;
}

bool Disk::remove(const std::string& path) { return std::remove(path.c_str()) == 0; }

}  // namespace convoy::fs
