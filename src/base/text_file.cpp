#include "base/text_file.h"

#include <iconv.h>
#include <sys/stat.h>

#include <utility>

#include "base/error.h"
#include "base/fd.h"

namespace convoy {
namespace {

constexpr int kMaxTextFileMib = 1;

std::string from_utf16(std::string bytes, const std::string& path) {
  std::string text(bytes.size() * 2, '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) != -1) {
    ::iconv(converter, &in, &in_left, &out, &out_left);
    ::iconv_close(converter);
  }
  if (in_left != 0) fail_invalid(path, " cannot be read as UTF-16. Save it as UTF-8");
  return text.substr(0, text.size() - out_left);
}

}  // namespace

std::string read_limited_file(const std::string& path, const std::string& what, int limit_mib) {
  const std::size_t limit = static_cast<std::size_t>(limit_mib) << 20;
  struct stat facts{};
  if (::stat(path.c_str(), &facts) != 0 || std::cmp_less_equal(facts.st_size, limit)) {
    std::optional<std::string> bytes = read_file(path, limit + 1);
    if (!bytes) fail_invalid("cannot read the ", what, ' ', path, ": ", errno_text(errno));
    if (bytes->size() <= limit) return std::move(*bytes);
  }
  fail_invalid(
      "the ", what, ' ', path, " is larger than ",
      limit_mib % 1024 == 0 ? concat(limit_mib / 1024, " GiB") : concat(limit_mib, " MiB"));
}

std::string read_text_file(const std::string& path, const std::string& what) {
  const std::string text = read_limited_file(path, what, kMaxTextFileMib);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) return from_utf16(text, path);
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

std::string read_secret_file(const std::string& path, const std::string& what) {
  std::string secret(trim(read_text_file(path, what)));
  if (secret.empty()) fail_invalid("the ", what, ' ', path, " is empty");
  return secret;
}

}  // namespace convoy
