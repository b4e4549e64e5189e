#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include <bit>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/error.h"
#include "base/fd.h"
#include "base/system.h"

namespace convoy {
namespace {

Memory map(std::size_t bytes, int flags, int fd) {
  bytes = std::max<std::size_t>(bytes, 1);
  void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (start == MAP_FAILED) fail_errno("cannot map ", size_text(bytes), " of memory");
  return {static_cast<std::byte*>(start), [bytes](std::byte* data) { ::munmap(data, bytes); }};
}

/// The number after `key` in a file of "key number" lines.
std::optional<std::int64_t> field_of(const std::string& path, const std::string& key) {
  for (const std::string& line : split(read_file(path).value_or(""), '\n')) {
    if (!line.starts_with(key + ' ')) continue;
    const std::string_view rest = trim(std::string_view(line).substr(key.size()));
    return parse_integer(rest.substr(0, rest.find(' ')));
  }
  return std::nullopt;
}

}  // namespace

Memory map_anonymous(std::size_t bytes) {
  Memory memory = map(bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
  ::madvise(memory.get(), bytes, MADV_HUGEPAGE);
  return memory;
}

Memory map_file(int fd, std::size_t bytes, Mapping mapping) {
  return map(bytes, mapping == Mapping::kShared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE, fd);
}

bool populate(const std::byte* start, std::size_t bytes, bool for_writing) {
  constexpr int kPopulateRead = 22;  // Of Linux 5.14. Before it, pages come in when touched.
  constexpr int kPopulateWrite = 23;
  const std::size_t skew = reinterpret_cast<std::uintptr_t>(start) % ::getpagesize();
  return ::madvise(const_cast<std::byte*>(start - skew), bytes + skew,
                   for_writing ? kPopulateWrite : kPopulateRead) == 0 ||
         errno == EINVAL || errno == EINTR;
}

void copy_past_caches(std::byte* out, const std::byte* in, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t kLine = 64;
  done = std::min(bytes, -std::bit_cast<std::uintptr_t>(out) % kLine);
  std::memcpy(out, in, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (std::size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(out + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(out + done, in + done, bytes - done);
}

std::uint64_t available_memory(const std::string& root) {
  std::int64_t available =
      field_of(root + "/proc/meminfo", "MemAvailable:").value_or(INT64_MAX / 1024) * 1024;
  for (const std::string& group : cgroup_directories("memory", root)) {
    const auto number = [&](const char* current, const char* old) {
      return parse_integer(
          read_file(group + current).value_or(read_file(group + old).value_or("")));
    };
    const auto limit = number("/memory.max", "/memory.limit_in_bytes");
    if (!limit) continue;
    // The kernel drops cached files before it kills a process. In cgroup v1 only the total_*
    // figures include child groups, as the usage figure does.
    std::int64_t cached = 0;
    for (const char* list : {"inactive_file", "active_file"}) {
      const std::string stat = group + "/memory.stat";
      cached += field_of(stat, concat("total_", list)).value_or(field_of(stat, list).value_or(0));
    }
    const std::int64_t used = number("/memory.current", "/memory.usage_in_bytes").value_or(0);
    available = std::min(available, *limit - std::max<std::int64_t>(used - cached, 0));
  }
  return static_cast<std::uint64_t>(std::max<std::int64_t>(available, 0));
}

std::string size_text(std::uint64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return concat(bytes, " B");
  std::size_t unit = 0;
  for (; bytes >= 1024 * std::uint64_t{1024} && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  const std::uint64_t tenths = (bytes * 10 + 512) / 1024;
  return concat(tenths / 10, '.', tenths % 10, ' ', kUnits.at(unit));
}

}  // namespace convoy
