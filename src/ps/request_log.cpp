#include "ps/request_log.h"

#include <algorithm>

#include "base/memory.h"
#include "base/system.h"
#include "base/text.h"

namespace convoy::ps {
namespace {

constexpr std::size_t kBytesBesideARequest = 128;  ///< Its entry, and the allocator's share.

}  // namespace

RequestLog::RequestLog(std::size_t servers, std::uint64_t limit)
    : limit_(limit), entries_(servers) {}

void RequestLog::add(std::size_t server, std::int64_t sequence, std::string_view request) {
  const std::size_t bytes = request.size() + kBytesBesideARequest;
  while (!marks_.empty() && bytes_ + bytes > limit_) {
    drop_first_mark();
    fault_ = concat("this trainer's requests since the last save have passed the limit of ",
                    size_text(limit_));
    if (std::exchange(has_warned_, true)) continue;
    notify(concat("warning: ", fault_, ", so until the next save a lost server restarts the whole ",
                  "job. Save more often, or raise --replay-limit-mb"));
  }
  if (marks_.empty()) return;
  entries_[server].push_back({sequence, std::make_shared<const std::string>(request)});
  bytes_ += bytes;
}

void RequestLog::note_reply(std::size_t server, std::int64_t sequence, bool has_changed_tables) {
  std::deque<Entry>& entries = entries_[server];
  const auto entry = std::ranges::lower_bound(entries, sequence, {}, &Entry::sequence);
  if (entry == entries.end() || entry->sequence != sequence) return;
  entry->has_succeeded = true;
  if (has_changed_tables) return;
  bytes_ -= entry->request->size() + kBytesBesideARequest;
  entries.erase(entry);
}

void RequestLog::mark(const std::string& stamp, std::int64_t sequence) {
  marks_.emplace_back(stamp, sequence);
}

void RequestLog::drop_first_mark() {
  marks_.pop_front();
  for (std::deque<Entry>& entries : entries_) {
    for (; !entries.empty() && entries[0].sequence <= start(); entries.pop_front())
      bytes_ -= entries[0].request->size() + kBytesBesideARequest;
  }
}

void RequestLog::note_stored(const std::string& directory, const std::string& stamp) {
  if (!sequence_at(stamp)) return;
  while (marks_[0].first != stamp) drop_first_mark();
  directory_ = directory;
  stored_ = stamp;
  fault_.clear();
}

void RequestLog::invalidate(const std::string& why) {
  while (!marks_.empty()) drop_first_mark();
  fault_ = why;
}

ReplayOffer RequestLog::offer() const {
  ReplayOffer offer{directory_, stored_};
  for (const auto& [stamp, sequence] : marks_) offer.reaches.push_back(stamp);
  return offer;
}

std::optional<std::int64_t> RequestLog::sequence_at(const std::string& stamp) const {
  const auto mark = std::ranges::find(marks_, stamp, &std::pair<std::string, std::int64_t>::first);
  return mark == marks_.end() ? std::nullopt : std::optional(mark->second);
}

std::optional<RequestLog::Entry> RequestLog::next_after(std::size_t server,
                                                        std::int64_t sequence) const {
  const auto entry = std::ranges::upper_bound(entries_[server], sequence, {}, &Entry::sequence);
  return entry == entries_[server].end() ? std::nullopt : std::optional(*entry);
}

}  // namespace convoy::ps
