#include "telemetry/event_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <condition_variable>
#include <mutex>

#include "base/fd.h"
#include "telemetry/lines.h"

namespace convoy::telemetry {
namespace {

constexpr std::size_t kMostUnwritten = std::size_t{1} << 20;
constexpr Duration kTimeToRetry = 5s;
constexpr Duration kTimeToClose = 10s;

Fd create_file(const std::string& path) {
  return Fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
}

/// A reader, or a crash, finds the old file or the new one.
Fd replace_file(const std::string& path, const std::string& text) {
  const std::string draft = path + ".new";
  Fd file = create_file(draft);
  if (file && write_all(file.get(), text) && ::fdatasync(file.get()) == 0 &&
      ::rename(draft.c_str(), path.c_str()) == 0) {
    return file;
  }
  const int error = errno;
  ::unlink(draft.c_str());
  errno = error;
  return {};
}

}  // namespace

struct EventLog::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  History history;
  std::vector<Sample> drafts;
  std::string unwritten;
  bool is_stale = false;  ///< The file and `unwritten` together are not the history.
  bool is_closing = false;
  bool is_closed = false;
  int error = 0;

  template <typename Entry>
  void add(const Entry& entry) {
    const std::string line = line_of(entry);
    const std::scoped_lock lock(mutex);
    if (history.add(entry)) {
      history.thin();
      is_stale = true;
    }
    is_stale |= unwritten.size() > kMostUnwritten;
    if (!is_stale) unwritten += line;
    changed.notify_all();
  }

  void mirror(const std::string& path) {
    Fd file = create_file(path);
    std::unique_lock lock(mutex);
    is_stale |= !file;
    for (bool is_last = false; !is_last;) {
      changed.wait(lock, [&] { return is_closing || is_stale || !unwritten.empty(); });
      is_last = is_closing;
      const std::string text = std::exchange(unwritten, {});
      const auto whole = std::exchange(is_stale, false) ? std::optional(history) : std::nullopt;
      lock.unlock();
      if (whole) file = replace_file(path, lines_of(*whole));
      const int outcome = file && (whole || write_all(file.get(), text)) ? 0 : errno;
      lock.lock();
      error = outcome;
      if (error == 0) continue;
      is_stale = true;
      changed.wait_for(lock, kTimeToRetry, [&] { return is_closing; });
    }
    is_closed = true;
    changed.notify_all();
  }
};

EventLog::EventLog(Launch launch, std::string path) : shared_(std::make_shared<Shared>()) {
  shared_->unwritten = line_of(launch);
  shared_->history.launch = std::move(launch);
  shared_->is_closed = path.empty();
  if (!path.empty())
    thread_ = std::thread([shared = shared_, file = std::move(path)] { shared->mirror(file); });
}

EventLog::~EventLog() { close(); }

bool EventLog::close() {
  std::unique_lock lock(shared_->mutex);
  shared_->is_closing = true;
  shared_->changed.notify_all();
  if (thread_.joinable()) {
    // Nothing interrupts a write to a hung disk. The thread owns all that it uses.
    shared_->changed.wait_for(lock, kTimeToClose, [&] { return shared_->is_closed; })
        ? thread_.join()
        : thread_.detach();
  }
  return shared_->is_closed && shared_->error == 0;
}

void EventLog::add(const Sample& sample) { shared_->add(sample); }
void EventLog::add(const Values& values) { shared_->add(values); }
void EventLog::add(const Note& note) { shared_->add(note); }

void EventLog::amend(int worker, double seconds, TimeUse use) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->history.amend(worker, seconds, use);
  shared_->is_stale = true;
  shared_->changed.notify_all();
}

void EventLog::set_drafts(std::vector<Sample> drafts) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->drafts = std::move(drafts);
}

History EventLog::history(bool with_drafts) const {
  const std::scoped_lock lock(shared_->mutex);
  History history = shared_->history;
  if (!with_drafts) return history;
  for (const Sample& draft : shared_->drafts) {
    // One that begins before the end of the last sample has been overtaken by it.
    const std::vector<Sample>& series = history.samples[draft.worker];
    if (series.empty() || draft.time - draft.spent.total() > series.back().time - 1e-3)
      history.add(draft);
  }
  return history;
}

int EventLog::error() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->error;
}

}  // namespace convoy::telemetry
