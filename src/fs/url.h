#pragma once

#include <string>
#include <string_view>

namespace convoy::fs {

/// Nothing in it is decoded: '%', '?' and '#' belong to the path.
struct Url {
  std::string scheme;  ///< In lower case; "file" for a plain path.
  std::string authority;
  std::string path;
};

/// Throws for a path or a URL that can name nothing.
void check_path(const std::string& path);

/// Whether `text` begins with SCHEME://.
bool has_scheme(std::string_view text);

/// The path of SCHEME://AUTHORITY is "/". Only a plain path and `hdfs:PATH` can be relative.
Url parse_url(std::string_view text);

/// Without empty parts, "." or a last '/', and with ".." resolved by name. At least "." or "/".
std::string normal_path(const std::string& path);
std::string base_name(std::string_view path);
/// "/" for "/a", and "." for "a".
std::string parent_path(std::string_view path);

/// Percent-encodes all but RFC 3986's unreserved characters and those in `kept`.
std::string percent_encode(std::string_view text, std::string_view kept = "");
/// Also turns '+' into a space.
std::string form_decode(std::string_view text);

}  // namespace convoy::fs
