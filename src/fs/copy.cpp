#include "fs/copy.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "fs/local.h"
#include "fs/task_group.h"
#include "fs/url.h"

namespace convoy::fs {
namespace {

constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

class FileSource : public Source {
 public:
  explicit FileSource(const std::string& path)
      // Without the flag, opening a named pipe would wait for its writer.
      : path_(path), file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat facts{};
    if (!file_ || ::fstat(file_.get(), &facts) != 0) fail_errno("cannot open ", path);
    if (!S_ISREG(facts.st_mode)) fail_invalid("cannot copy ", path, ": it is no regular file");
    size_ = facts.st_size;
  }

  [[nodiscard]] std::uint64_t size() const override { return size_; }

  std::string_view read(std::uint64_t offset) override {
    check_cancelled();
    block_.resize(std::min<std::uint64_t>(kBlockBytes, size_ - offset));
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(file_.get(), block_.data(), block_.size(), static_cast<off_t>(offset)));
    if (got < 0) fail_errno("cannot read ", path_);
    if (got == 0) fail(ErrorKind::kSystem, path_, " shrank while it was read");
    return {block_.data(), static_cast<std::size_t>(got)};
  }

 private:
  std::string path_;
  Fd file_;
  std::uint64_t size_ = 0;
  std::string block_;
};

void fetch(const Place& from, const Place& to) {
  const std::string directory = parent_path(to.path);
  to.storage.make_directories(directory);
  const std::string temporary = join_path(directory, temporary_name());
  Disk disk;
  const Fd file = disk.create(temporary);
  if (!file) fail_errno("cannot write ", to.url);
  try {
    const bool exists = from.storage.read(from.path, {}, [&](std::string_view bytes) {
      if (!write_all(file.get(), bytes)) fail_errno("cannot write ", to.url);
    });
    if (!exists) fail(ErrorKind::kNotFound, "cannot copy ", from.url, ": it is gone");
    if (!disk.sync(file.get()) || !disk.rename(temporary, to.path, true) ||
        !disk.sync_directory(directory)) {
      fail_errno("cannot write ", to.url);
    }
  } catch (...) {
    disk.remove(temporary);
    throw;
  }
}

void copy_file(const Place& from, const Place& to) {
  if (!from.storage.is_local()) return fetch(from, to);
  FileSource source(from.path);
  to.storage.write(to.path, source);
}

void check_room(const Entry& coming, const std::optional<Entry>& present, const Place& to,
                bool overwrite) {
  if (!present || (coming.is_directory && present->is_directory)) return;
  if (coming.is_directory != present->is_directory) {
    fail(ErrorKind::kExists, "cannot copy to ", to.url, ": it is a ",
         present->is_directory ? "directory" : "file");
  }
  if (!overwrite) {
    fail(ErrorKind::kExists, "cannot copy to ", to.url, ": it exists, and overwrite is off");
  }
}

void copy_children(const Place& from, const Place& to, const CopyOptions& options) {
  const std::vector<Entry> entries = from.storage.list(from.path, true);
  std::map<std::string, std::optional<Entry>> present;
  // A listing saves a round trip for each name, but a local directory can be the user's whole home.
  if (!to.storage.is_local()) {
    for (const Entry& entry : to.storage.list(to.path, true)) present[entry.path] = entry;
  }
  std::set<std::string> parents;
  for (const Entry& entry : entries) {
    const Place target = to.child(entry.path);
    // A key of S3 can be any text.
    if (concat('/', entry.path, '/').find("/../") != std::string::npos) {
      fail_invalid("cannot copy ", from.child(entry.path).url, ": it leads out of its directory");
    }
    check_room(entry, to.storage.is_local() ? to.storage.stat(target.path) : present[entry.path],
               target, options.overwrite);
    parents.insert(parent_path(entry.path));
  }
  if (entries.empty()) to.storage.make_directories(to.path);

  TaskGroup tasks(options.width);
  for (const Entry& entry : entries) {
    if (!entry.is_directory) {
      tasks.start([&] { copy_file(from.child(entry.path), to.child(entry.path)); });
    } else if (!parents.contains(entry.path)) {  // The others come with their files.
      tasks.start([&] { to.storage.make_directories(join_path(to.path, entry.path)); });
    }
  }
  tasks.finish();
}

}  // namespace

void copy(const Place& from, const Place& to, const CopyOptions& options) {
  if (options.width < 1) fail_invalid("multi_processes must be at least 1, not ", options.width);
  const std::optional<Entry> source = from.storage.stat(from.path);
  if (!source) fail(ErrorKind::kNotFound, "cannot copy ", from.url, ": it does not exist");
  const std::optional<Entry> present = to.storage.stat(to.path);
  if (!source->is_directory && present && present->is_directory) {
    const Place inside = to.child(source->path);
    check_room(*source, to.storage.stat(inside.path), inside, options.overwrite);
    return copy_file(from, inside);
  }
  check_room(*source, present, to, options.overwrite);
  if (source->is_directory) return copy_children(from, to, options);
  copy_file(from, to);
}

}  // namespace convoy::fs
