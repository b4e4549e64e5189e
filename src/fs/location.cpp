#include <filesystem>

#include "base/error.h"
#include "fs/hdfs/hdfs.h"
#include "fs/local.h"
#include "fs/s3/s3.h"

namespace convoy::fs {

Location open_location(const std::string& url, const Environment& environment) {
  check_path(url);
  const Url parts = parse_url(url);
  if (parts.scheme == "file") {
    std::string path = std::filesystem::absolute(parts.path);
    while (path.size() > 1 && path.ends_with('/')) path.pop_back();
    return {local_storage(), path};
  }
  const std::string path = normal_path(parts.path);
  if (parts.scheme == "s3") return {s3_storage(parts.authority, environment), path};
  if (parts.scheme == "hdfs") return {hadoop_storage(parts.authority, environment), path};
  if (parts.scheme == "webhdfs" || parts.scheme == "swebhdfs") {
    return {webhdfs_storage(parts, environment), path};
  }
  fail_invalid("Convoy knows no scheme '", parts.scheme,
               "'. It opens paths, and file://, hdfs://, webhdfs://, swebhdfs:// and s3:// URLs");
}

}  // namespace convoy::fs
