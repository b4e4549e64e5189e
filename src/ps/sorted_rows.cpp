#include "ps/sorted_rows.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/environment.h"
#include "base/error.h"

namespace convoy::ps {
namespace {

constexpr std::size_t kScratchWriteBytes = std::size_t{1} << 20;
constexpr std::size_t kMergeBytes = std::size_t{32} << 20;  ///< For the buffers of all runs.

}  // namespace

ScratchFile::ScratchFile() : directory_(lookup(current_environment(), "TMPDIR").value_or("/tmp")) {
  std::string path = directory_ + "/convoy-export-XXXXXX";
  file_.reset(::mkostemp(path.data(), O_CLOEXEC));
  if (!file_) fail_errno("cannot make a temporary file in ", directory_);
  ::unlink(path.c_str());
}

void ScratchFile::append(const void* bytes, std::size_t count) {
  pending_.append(static_cast<const char*>(bytes), count);
  size_ += count;
  if (pending_.size() >= kScratchWriteBytes) flush();
}

void ScratchFile::flush() {
  if (!write_all(file_.get(), pending_))
    fail_errno("set TMPDIR to a larger disk: cannot sort the table in ", directory_);
  pending_.clear();
}

void ScratchFile::read(std::uint64_t offset, std::span<char> out) {
  if (!pending_.empty()) flush();
  if (::pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset)) != std::ssize(out))
    fail_errno("cannot read a temporary file in ", directory_);
}

void SortedRows::add(Keys keys, const std::byte* rows) {
  const std::size_t row_bytes = record_bytes_ - sizeof(Key);
  std::vector<std::pair<Key, std::size_t>> order(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) order[i] = {keys[i], i};
  std::ranges::sort(order);
  const std::uint64_t start = file_.size();
  for (const auto& [key, place] : order) {
    file_.append(&key, sizeof key);
    file_.append(rows + place * row_bytes, row_bytes);
  }
  runs_.push_back({start, file_.size()});
}

void SortedRows::enqueue(std::size_t number) {
  Run& run = runs_[number];
  if (run.place == run.buffer.size()) {
    const std::size_t records =
        std::max<std::size_t>(kMergeBytes / runs_.size() / record_bytes_, 1);
    run.buffer.resize(std::min<std::uint64_t>(records * record_bytes_, run.end - run.offset));
    run.place = 0;
    if (run.buffer.empty()) return;
    file_.read(run.offset, run.buffer);
    run.offset += run.buffer.size();
  }
  Key key = 0;
  std::memcpy(&key, run.buffer.data() + run.place, sizeof key);
  heads_.emplace(key, -static_cast<std::int64_t>(number));
}

std::optional<SortedRows::Row> SortedRows::next() {
  for (std::size_t run = 0; !has_begun_ && run < runs_.size(); ++run) enqueue(run);
  has_begun_ = true;
  if (heads_.empty()) return std::nullopt;
  const Key key = heads_.top().first;
  const Run& newest = runs_[-heads_.top().second];
  row_.assign(newest.buffer, newest.place + sizeof key, record_bytes_ - sizeof key);
  while (!heads_.empty() && heads_.top().first == key) {
    const std::size_t run = -heads_.top().second;
    heads_.pop();
    runs_[run].place += record_bytes_;
    enqueue(run);
  }
  return Row{key, row_};
}

}  // namespace convoy::ps
