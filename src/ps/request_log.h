#pragma once

#include <deque>
#include <memory>

#include "ps/protocol.h"

namespace convoy::ps {

/// A trainer's requests that have changed tables since the last save, for a server's replacement.
/// For one thread at a time.
///
/// A *mark* is the place in the log at which a save began. The job's start is a mark too, with the
/// stamp "".
class RequestLog {
 public:
  struct Entry {
    std::int64_t sequence = 0;
    std::shared_ptr<const std::string> request;
    bool has_succeeded = false;  ///< Otherwise its outcome is not known.
  };

  RequestLog(std::size_t servers, std::uint64_t limit);

  /// Call it before the request is sent. At the limit, the oldest requests are dropped.
  void add(std::size_t server, std::int64_t sequence, std::string_view request);
  /// A request that has failed or has changed nothing is taken out again.
  void note_reply(std::size_t server, std::int64_t sequence, bool has_changed_tables);

  /// The save with this stamp has the effects of the requests up to `sequence`, and of no others.
  void mark(const std::string& stamp, std::int64_t sequence);
  /// The save is committed, so the requests before it are dropped.
  void note_stored(const std::string& directory, const std::string& stamp);
  /// Drops all. The log is of no use until the next save is committed.
  void invalidate(const std::string& why);

  /// Why the log does not reach back to a committed save. Empty if it does.
  [[nodiscard]] const std::string& fault() const { return fault_; }
  [[nodiscard]] ReplayOffer offer() const;
  /// Returns the sequence number at a mark.
  [[nodiscard]] std::optional<std::int64_t> sequence_at(const std::string& stamp) const;
  /// Returns the server's first request after that sequence number.
  [[nodiscard]] std::optional<Entry> next_after(std::size_t server, std::int64_t sequence) const;
  /// The log has all requests after this sequence number.
  [[nodiscard]] std::int64_t start() const { return marks_.empty() ? INT64_MAX : marks_[0].second; }

 private:
  void drop_first_mark();

  std::uint64_t limit_;
  std::uint64_t bytes_ = 0;
  std::vector<std::deque<Entry>> entries_;  ///< By server.
  std::deque<std::pair<std::string, std::int64_t>> marks_{{"", 0}};
  std::string directory_;
  std::string stored_;
  std::string fault_;
  bool has_warned_ = false;
};

}  // namespace convoy::ps
