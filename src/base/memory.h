#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace convoy {

/// Mapped memory, which is unmapped with its last copy. An aliasing copy may point into it.
using Memory = std::shared_ptr<std::byte>;

/// Zeroed and private, on huge pages where the kernel has them. A page counts once it is used.
Memory map_anonymous(std::size_t bytes);

enum class Mapping : std::uint8_t { kShared, kPrivate };

/// Readable and writable. What is written to a private mapping does not reach the file.
Memory map_file(int fd, std::size_t bytes, Mapping mapping);

/// Brings mapped pages in. False, with errno set, where touching one would raise SIGBUS.
bool populate(const std::byte* start, std::size_t bytes, bool for_writing);

/// Like memcpy, for bytes that nobody will read soon. Where the processor can, it writes past the
/// caches, which is faster and leaves the caches to the caller's own data.
void copy_past_caches(std::byte* out, const std::byte* in, std::size_t bytes);

/// What this process could still take, by the kernel's estimate and its control groups' limits.
std::uint64_t available_memory(const std::string& root = "");

/// "512 B", "1.5 GiB".
std::string size_text(std::uint64_t bytes);

}  // namespace convoy
