#include "fs/url.h"

#include <charconv>
#include <filesystem>

#include "base/error.h"

namespace convoy::fs {
namespace {

// Unlike isalnum, this does not change with the locale that Python sets.
bool is_letter_or_digit(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
}

}  // namespace

void check_path(const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    fail_invalid("a path must not be empty, nor hold a NUL character");
  }
}

bool has_scheme(std::string_view text) {
  std::size_t end = 0;
  while (end < text.size() && (is_letter_or_digit(text[end]) || text[end] == '+')) ++end;
  return end > 0 && text.substr(end).starts_with("://");
}

Url parse_url(std::string_view text) {
  if (!has_scheme(text)) {
    constexpr std::string_view kHdfs = "hdfs:";
    if (!text.starts_with(kHdfs)) return {"file", "", std::string(text)};
    return {"hdfs", "", std::string(text.substr(kHdfs.size()))};
  }
  const std::string scheme = lower_case(text.substr(0, text.find(':')));
  const std::string rest(text.substr(scheme.size() + 3));
  if (scheme == "file") return {scheme, "", rest.empty() ? "/" : rest};
  const std::size_t slash = rest.find('/');
  return {scheme, rest.substr(0, slash), slash == std::string::npos ? "/" : rest.substr(slash)};
}

std::string normal_path(const std::string& path) {
  std::string normal = std::filesystem::path(path).lexically_normal();
  while (normal.size() > 1 && normal.ends_with('/')) normal.pop_back();
  return normal.empty() ? "." : normal;
}

std::string base_name(std::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string parent_path(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, slash == 0 ? 1 : slash));
}

std::string percent_encode(std::string_view text, std::string_view kept) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  const std::string plain = concat("-._~", kept);
  std::string encoded;
  for (const char c : text) {
    if (is_letter_or_digit(c) || plain.find(c) != std::string::npos) {
      encoded += c;
    } else {
      const auto byte = static_cast<unsigned char>(c);
      encoded += {'%', kDigits[byte >> 4], kDigits[byte & 15]};
    }
  }
  return encoded;
}

std::string form_decode(std::string_view text) {
  std::string decoded;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view digits = text.substr(at + 1, 2);
    unsigned char byte = 0;
    if (text[at] == '%' && digits.size() == 2 &&
        std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end()) {
      decoded += static_cast<char>(byte);
      at += 2;
    } else {
      decoded += text[at] == '+' ? ' ' : text[at];
    }
  }
  return decoded;
}

}  // namespace convoy::fs
