#include "ps/budget.h"

#include <algorithm>

#include "base/error.h"
#include "base/memory.h"

namespace convoy::ps {
namespace {
constexpr std::uint64_t kBetweenLooks = std::uint64_t{16} << 20;
constexpr std::uint64_t kLeastReserve = std::uint64_t{64} << 20;
}  // namespace

Budget::Budget(std::optional<std::uint64_t> limit)
    : limit_(limit), reserve_(std::max(kLeastReserve, available_memory() / 20)) {}

void Budget::require(std::uint64_t bytes, const std::string& table) {
  if (bytes == 0) return;
  const std::scoped_lock lock(mutex_);
  const auto refuse = [&](const std::string& why) {
    fail(ErrorKind::kSystem, "table '", table, "' needs ", size_text(bytes),
         " more, but the tables ", "here hold ", size_text(used_), " and ", why,
         ". Shrink them, admit fewer keys, or use more servers");
  };
  if (limit_ && used_ + bytes > *limit_) refuse("the memory limit is " + size_text(*limit_));
  if (used_ + bytes <= known_to_fit_) return;
  // Other processes take memory too, so the answer holds only for a while.
  const std::uint64_t free = available_memory();
  if (free < reserve_ + bytes) refuse(concat("only ", size_text(free), " of memory is free"));
  known_to_fit_ = used_ + bytes + kBetweenLooks;
}

void Budget::note(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  used_ += bytes;
  if (bytes < 0) known_to_fit_ = 0;
}

}  // namespace convoy::ps
