#pragma once

#include "fs/storage.h"

namespace convoy::fs {

/// A path is '/' and a key. A directory is a prefix that keys share, or an empty object whose key
/// ends in '/'.
std::shared_ptr<Storage> s3_storage(const std::string& bucket, const Environment& environment);

}  // namespace convoy::fs
