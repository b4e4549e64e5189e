#pragma once

#include <string>

namespace convoy {

/// The bytes of a user's file. Throws if it has more than `limit_mib` MiB: a regular file before
/// any of it is read, and a pipe or device as soon as it passes the limit.
std::string read_limited_file(const std::string& path, const std::string& what, int limit_mib);

/// The text of a file that a person wrote, as UTF-8 without a byte order mark. It may be UTF-16, as
/// Windows saves it, and at most 1 MiB. `what` names the file's purpose in errors.
std::string read_text_file(const std::string& path, const std::string& what);

/// The same without the space around it. Throws if that leaves nothing.
std::string read_secret_file(const std::string& path, const std::string& what);

}  // namespace convoy
