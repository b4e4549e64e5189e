#pragma once

// Copies between the local disk and any storage.

#include "fs/storage.h"

namespace convoy::fs {

/// One end of a copy or a move.
struct Place {
  Storage& storage;
  std::string path;
  std::string url;  ///< For messages.

  [[nodiscard]] Place child(const std::string& name) const {
    return {storage, join_path(path, name), join_path(url, name)};
  }
};

struct CopyOptions {
  int width = 1;  ///< How many files travel at a time.
  bool overwrite = false;
};

/// Copies a directory's children into `to`, or a file to `to`, or into it if that is a directory.
/// At least one end is local. Every clash is found before the first byte moves, and a failure
/// deletes nothing.
void copy(const Place& from, const Place& to, const CopyOptions& options);

}  // namespace convoy::fs
