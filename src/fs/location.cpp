#include <filesystem>

#include "base/error.h"
#include "fs/local.h"

namespace convoy::fs {

Location open_location(const std::string& url, const Environment& /*environment*/) {
  if (url.empty() || url.find('\0') != std::string::npos) {
    fail_invalid("a path must not be empty, nor hold a NUL character");
  }
  const std::size_t scheme_end = url.find("://");
  const std::string scheme = scheme_end == std::string::npos ? "" : url.substr(0, scheme_end);
  if (!scheme.empty() && scheme != "file") {
    fail_invalid("cannot open ", url, ": Convoy knows no scheme '", scheme, '\'');
  }
  std::string path = std::filesystem::absolute(scheme.empty() ? url : url.substr(scheme_end + 3));
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return {local_storage(), path};
}

}  // namespace convoy::fs
