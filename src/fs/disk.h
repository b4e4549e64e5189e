#pragma once

#include <string>
#include <string_view>

#include "base/fd.h"

namespace convoy::fs {

/// The system calls by which local storage changes files. Crash tests override them, to fail one
/// and to learn what was synced. Each returns false, or no descriptor, with errno set.
class Disk {
 public:
  virtual ~Disk() = default;

  /// Fails if the file exists.
  virtual Fd create(const std::string& path);
  virtual bool append(int file, std::string_view bytes);
  virtual bool sync(int file);
  virtual bool sync_directory(const std::string& path);
  virtual bool make_directory(const std::string& path);
  /// Without `replace`, fails with EEXIST if `to` exists.
  virtual bool rename(const std::string& from, const std::string& to, bool replace);
  /// A file, or an empty directory.
  virtual bool remove(const std::string& path);
};

}  // namespace convoy::fs
