#include <convoy/file_system.h>

#include <filesystem>

#include "base/error.h"
#include "fs/copy.h"
#include "fs/local.h"
#include "fs/url.h"

namespace convoy {
namespace {

using fs::Entry;
using fs::Place;

/// On the local disk ".." is left to the kernel, since it may follow a link.
std::string tidy(const fs::Storage& storage, const std::string& path) {
  if (!storage.is_local()) return fs::normal_path(path);
  std::filesystem::path kept;
  for (const auto& part : std::filesystem::absolute(path)) {
    if (!part.empty() && part != ".") kept /= part;
  }
  return kept;
}

Place on_disk(const std::string& path) {
  static const std::shared_ptr<fs::Storage> disk = fs::local_storage();
  fs::check_path(path);
  if (fs::has_scheme(path)) fail_invalid("a local path is needed here, not a URL");
  return {*disk, tidy(*disk, path), tidy(*disk, path)};
}

bool is_within(const Place& inner, const Place& outer) {
  return fs::join_path(inner.path, "").starts_with(fs::join_path(outer.path, ""));
}

/// The old target is deleted last, so a failure loses neither.
void replace(const Place& from, const Place& to) {
  fs::Storage& storage = from.storage;
  const std::string aside = fs::join_path(fs::parent_path(to.path), fs::temporary_name());
  storage.move(to.path, aside);
  try {
    // Two spellings of one path show only now.
    if (!storage.stat(from.path)) fail_invalid("cannot move ", from.url, " onto itself");
    storage.move(from.path, to.path);
  } catch (...) {
    try {
      if (!storage.stat(to.path)) storage.move(aside, to.path);
    } catch (const Error& error) {
      fail(error.kind(), error.what(), ". What was at ", to.url, " is now at ", aside);
    }
    throw;
  }
  storage.remove({aside});
}

}  // namespace

struct FileSystem::State {
  fs::Url url;
  fs::Location root;

  [[nodiscard]] Place at(std::string path) const {
    fs::check_path(path);
    if (fs::has_scheme(path)) {
      const fs::Url other = fs::parse_url(path);
      if (other.scheme != url.scheme || other.authority != url.authority) {
        fail_invalid("this ", other.scheme, ":// URL is not on the file system ", url.scheme, "://",
                     url.authority);
      }
      path = other.path;
    }
    fs::Storage& storage = *root.storage;
    path = tidy(storage, path.starts_with('/') ? path : fs::join_path(root.path, path));
    if (storage.is_local()) return {storage, path, path};
    return {storage, path,
            concat(url.scheme, path.starts_with('/') ? "://" : ":", url.authority, path)};
  }

  [[nodiscard]] std::optional<Entry> stat(const std::string& path) const {
    return root.storage->stat(at(path).path);
  }
};

FileSystem::FileSystem(const std::string& url)
    : state_(std::make_shared<State>(
          State{fs::parse_url(url), fs::open_location(url, current_environment())})) {}

bool FileSystem::is_exist(const std::string& path) const { return state_->stat(path).has_value(); }

bool FileSystem::is_dir(const std::string& path) const {
  const std::optional<Entry> entry = state_->stat(path);
  return entry && entry->is_directory;
}

bool FileSystem::is_file(const std::string& path) const {
  const std::optional<Entry> entry = state_->stat(path);
  return entry && !entry->is_directory;
}

FileSystem::Listing FileSystem::ls_dir(const std::string& path) const {
  const Place place = state_->at(path);
  Listing listing;
  for (Entry& entry : place.storage.list(place.path, false)) {
    (entry.is_directory ? listing.dirs : listing.files).push_back(std::move(entry.path));
  }
  return listing;
}

std::vector<std::string> FileSystem::list_dirs(const std::string& path) const {
  return ls_dir(path).dirs;
}

std::vector<FileSystem::FileInfo> FileSystem::list_files_info(
    const std::vector<std::string>& paths) const {
  std::vector<FileInfo> files;
  for (const std::string& path : paths) {
    const Place place = state_->at(path);
    const std::vector<Entry> entries = place.storage.list(place.path, false);
    for (const Entry& entry : entries) {
      if (!entry.is_directory) files.push_back({fs::join_path(path, entry.path), entry.size});
    }
    const std::optional<Entry> itself = entries.empty() ? state_->stat(path) : std::nullopt;
    if (itself && !itself->is_directory) files.push_back({path, itself->size});
  }
  return files;
}

std::string FileSystem::cat(const std::string& path) const {
  const Place place = state_->at(path);
  std::string bytes;
  if (is_file(path)) {
    place.storage.read(place.path, {}, [&](std::string_view more) { bytes += more; });
  }
  return bytes;
}

void FileSystem::mkdirs(const std::string& path) const {
  const Place place = state_->at(path);
  const std::optional<Entry> present = state_->stat(path);
  if (!present) return place.storage.make_directories(place.path);
  if (!present->is_directory) {
    fail(ErrorKind::kExists, "cannot make the directory ", place.url, ": it is a file");
  }
}

void FileSystem::touch(const std::string& path, bool exist_ok) const {
  const Place place = state_->at(path);
  const bool is_new = !is_exist(path) && place.storage.publish(place.path, "");
  if (!is_new && !exist_ok) fail(ErrorKind::kExists, "cannot create ", place.url, ": it exists");
}

void FileSystem::remove(const std::string& path) const {
  const Place place = state_->at(path);
  if (place.path == "/") fail_invalid("cannot delete ", place.url, ": it is the root");
  place.storage.remove({place.path});
}

void FileSystem::mv(const std::string& source, const std::string& target,
                    const MoveOptions& options) const {
  const Place from = state_->at(source);
  const Place to = state_->at(target);
  if (!is_exist(source)) {
    if (!options.test_exists && is_exist(target)) return;
    fail(ErrorKind::kNotFound, "cannot move ", from.url, ": it does not exist");
  }
  const bool is_taken = is_exist(target);
  if (is_taken && !options.overwrite) {
    fail(ErrorKind::kExists, "cannot move ", from.url, " to ", to.url, ": that exists");
  }
  if (is_within(from, to) || is_within(to, from)) {
    fail_invalid("cannot move ", from.url, " to ", to.url, ": one holds the other");
  }
  if (is_taken) return replace(from, to);
  if (const std::string directory = fs::parent_path(to.path);
      directory != fs::parent_path(from.path)) {
    to.storage.make_directories(directory);
  }
  to.storage.move(from.path, to.path);
}

void FileSystem::rename(const std::string& source, const std::string& target) const {
  const bool replaces = is_file(target) && is_file(source);
  if (!replaces || need_upload_download()) return mv(source, target, {.overwrite = replaces});
  // Readers of a local file rely on never finding it missing.
  const Place from = state_->at(source);
  const Place to = state_->at(target);
  fs::Disk disk;
  if (!disk.rename(from.path, to.path, true) || !disk.sync_directory(fs::parent_path(to.path))) {
    fail_errno("cannot move ", from.url, " to ", to.url);
  }
}

void FileSystem::upload(const std::string& local_path, const std::string& path,
                        const CopyOptions& options) const {
  fs::copy(on_disk(local_path), state_->at(path), {options.multi_processes, options.overwrite});
}

void FileSystem::upload_dir(const std::string& local_dir, const std::string& dest_dir,
                            const CopyOptions& options) const {
  const Place from = on_disk(local_dir);
  const std::string name = fs::base_name(fs::normal_path(from.path));
  fs::copy(from, state_->at(dest_dir).child(name), {options.multi_processes, options.overwrite});
}

void FileSystem::download(const std::string& path, const std::string& local_path,
                          const CopyOptions& options) const {
  fs::copy(state_->at(path), on_disk(local_path), {options.multi_processes, options.overwrite});
}

bool FileSystem::need_upload_download() const { return !state_->root.storage->is_local(); }

}  // namespace convoy
