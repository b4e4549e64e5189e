#pragma once

// Making an object: by one request if it is small, or else in parts, of which a failure leaves
// none.

#include "fs/s3/bucket.h"

namespace convoy::fs {

/// 16 MiB, or more where 10,000 of those would not hold `size`.
std::uint64_t part_size(std::uint64_t size);

/// Reads `source` once, in order, on this thread. Holds 64 MiB of it, or one part if that is more.
void upload_object(Bucket& bucket, const std::string& key, Source& source);

/// Copies inside the service.
void copy_object(Bucket& bucket, const std::string& from, const std::string& to,
                 std::uint64_t size);

}  // namespace convoy::fs
