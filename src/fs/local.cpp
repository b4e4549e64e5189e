#include "fs/local.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "fs/url.h"

namespace convoy::fs {
namespace {

constexpr std::size_t kWriteBytes = std::size_t{8} << 20;
constexpr std::size_t kReadBytes = std::size_t{1} << 20;
constexpr std::string_view kTemporaryPrefix = ".convoy-";
constexpr std::string_view kTemporarySuffix = ".tmp";

bool means_missing(int error) { return error == ENOENT || error == ENOTDIR; }

bool is_link(const std::string& path) {
  struct stat facts{};
  return ::lstat(path.c_str(), &facts) == 0 && S_ISLNK(facts.st_mode);
}

std::vector<std::string> names_in(const std::string& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && !means_missing(error.value())) {
    fail(ErrorKind::kSystem, "cannot list ", directory, ": ", error.message());
  }
  return names;
}

class LocalStorage : public Storage {
 public:
  explicit LocalStorage(std::shared_ptr<Disk> disk) : disk_(std::move(disk)) {}

  std::optional<Entry> stat(const std::string& path) override {
    struct stat facts{};
    if (::stat(path.c_str(), &facts) != 0) {
      if (means_missing(errno)) return std::nullopt;
      fail_errno("cannot look at ", path);
    }
    const bool is_directory = S_ISDIR(facts.st_mode);
    return Entry{base_name(path), is_directory,
                 is_directory ? 0 : static_cast<std::uint64_t>(facts.st_size)};
  }

  std::vector<Entry> list(const std::string& path, bool recursive) override {
    std::vector<Entry> entries;
    for (const std::string& name : names_in(path)) {
      const std::string child = join_path(path, name);
      const std::optional<Entry> entry = stat(child);
      if (!entry) continue;
      entries.push_back(*entry);
      if (!recursive || !entry->is_directory || leads_back(child, path)) continue;
      for (Entry& inner : list(child, true)) {
        inner.path = join_path(name, inner.path);
        entries.push_back(std::move(inner));
      }
    }
    std::ranges::sort(entries, {}, &Entry::path);
    return entries;
  }

  bool read(const std::string& path, Range range, const Sink& sink) override {
    const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file && means_missing(errno)) return false;
    if (!file) fail_errno("cannot open ", path);
    std::string buffer(std::min<std::uint64_t>(kReadBytes, range.length), '\0');
    while (range.length > 0) {
      check_interrupt();
      const ssize_t got = TEMP_FAILURE_RETRY(
          ::pread(file.get(), buffer.data(), std::min<std::uint64_t>(buffer.size(), range.length),
                  static_cast<off_t>(range.offset)));
      if (got < 0) fail_errno("cannot read ", path);
      if (got == 0) break;
      sink({buffer.data(), static_cast<std::size_t>(got)});
      range.offset += got;
      range.length -= got;
    }
    return true;
  }

  void write(const std::string& path, Source& source) override { place(path, source, true); }

  bool publish(const std::string& path, std::string_view bytes) override {
    MemorySource source(bytes);
    return place(path, source, false) || has_bytes(*this, path, bytes).value_or(false);
  }

  void make_directories(const std::string& path) override {
    const std::optional<Entry> present = stat(path);
    if (present && present->is_directory) return;
    if (present) fail(ErrorKind::kSystem, "cannot make the directory ", path, ": it is a file");
    make_directories(parent_path(path));
    if (!disk_->make_directory(path) && errno != EEXIST) {
      fail_errno("cannot make the directory ", path);
    }
    sync_parent(path);
  }

  void move(const std::string& from, const std::string& to) override {
    if (!disk_->rename(from, to, false)) fail_errno("cannot move ", from, " to ", to);
    sync_parent(to);
    sync_parent(from);
  }

  void remove(const std::vector<std::string>& paths) override {
    for (const std::string& path : paths) {
      if (remove_tree(path)) sync_parent(path);
    }
  }

  void remove_if_empty(const std::vector<std::string>& directories) override {
    for (const std::string& path : directories) {
      const std::optional<Entry> entry = stat(path);
      if (!entry || !entry->is_directory || !names_in(path).empty()) continue;
      if (!disk_->remove(path) && errno != ENOTEMPTY && errno != EEXIST && errno != ENOENT) {
        fail_errno("cannot delete ", path);
      }
    }
  }

  [[nodiscard]] bool is_local() const override { return true; }

 private:
  /// Whether `child` is a link to a directory above itself, which a listing would follow for ever.
  static bool leads_back(const std::string& child, std::filesystem::path above) {
    std::error_code ignored;
    for (; is_link(child) && above.has_relative_path(); above = above.parent_path()) {
      if (std::filesystem::equivalent(child, above, ignored)) return true;
    }
    return false;
  }

  /// Returns false if the file exists and must not be replaced.
  bool place(const std::string& path, Source& source, bool replace) {
    make_directories(parent_path(path));
    const std::string temporary = join_path(parent_path(path), temporary_name());
    try {
      fill(temporary, path, source);
      if (disk_->rename(temporary, path, replace)) {
        sync_parent(path);
        return true;
      }
      if (replace || errno != EEXIST) fail_errno("cannot write ", path);
    } catch (...) {
      disk_->remove(temporary);  // On a full disk, this gives the room back.
      throw;
    }
    disk_->remove(temporary);
    return false;
  }

  void fill(const std::string& temporary, const std::string& path, Source& source) {
    const Fd file = disk_->create(temporary);
    if (!file) fail_errno("cannot write ", path);
    for (std::uint64_t offset = 0; offset < source.size();) {
      check_interrupt();
      const std::string_view bytes = source.read(offset).substr(0, kWriteBytes);
      if (!disk_->append(file.get(), bytes)) fail_errno("cannot write ", path);
      offset += bytes.size();
    }
    if (!disk_->sync(file.get())) fail_errno("cannot sync ", path);
  }

  bool remove_tree(const std::string& path) {
    if (!is_link(path)) {
      for (const std::string& name : names_in(path)) remove_tree(join_path(path, name));
    }
    if (disk_->remove(path)) return true;
    if (!means_missing(errno)) fail_errno("cannot delete ", path);
    return false;
  }

  void sync_parent(const std::string& path) {
    if (!disk_->sync_directory(parent_path(path))) fail_errno("cannot sync ", parent_path(path));
  }

  std::shared_ptr<Disk> disk_;
};

}  // namespace

bool is_temporary_name(std::string_view name) {
  return name.starts_with(kTemporaryPrefix) && name.ends_with(kTemporarySuffix);
}

std::string temporary_name() { return concat(kTemporaryPrefix, random_hex(16), kTemporarySuffix); }

std::shared_ptr<Storage> local_storage(std::shared_ptr<Disk> disk) {
  return std::make_shared<LocalStorage>(std::move(disk));
}

}  // namespace convoy::fs
