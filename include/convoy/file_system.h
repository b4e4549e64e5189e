#pragma once

#include <convoy/error.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace convoy {

struct MoveOptions {
  bool overwrite = false;
  /// If false, a move that has already happened, with only its target there, is no error.
  bool test_exists = true;
};

struct CopyOptions {
  /// How many files travel at a time.
  int multi_processes = 5;
  /// Replaces files of the same name. Other files at the target always stay.
  bool overwrite = false;
};

/// Files on the local disk, HDFS or S3. Copies share connections, and any thread may use one.
///
/// A path is relative to the URL that was opened, or absolute, or a URL on the same service.
/// Transient failures are retried. A lasting outage throws, and is never reported as a missing
/// file.
class FileSystem {
 public:
  struct Listing {
    std::vector<std::string> dirs;
    std::vector<std::string> files;
  };
  struct FileInfo {
    std::string path;
    std::uint64_t size = 0;
  };

  /// A local path, or a file://, hdfs://, webhdfs://, swebhdfs:// or s3:// URL. It reads the
  /// environment, and contacts no service yet.
  explicit FileSystem(const std::string& url = ".");

  [[nodiscard]] bool is_exist(const std::string& path) const;
  [[nodiscard]] bool is_dir(const std::string& path) const;
  [[nodiscard]] bool is_file(const std::string& path) const;

  /// Sorted base names. None if `path` is no directory.
  [[nodiscard]] Listing ls_dir(const std::string& path) const;
  [[nodiscard]] std::vector<std::string> list_dirs(const std::string& path) const;
  /// Lists the files among `paths`, and the files directly inside the directories among `paths`.
  [[nodiscard]] std::vector<FileInfo> list_files_info(const std::vector<std::string>& paths) const;
  /// A file's bytes. Empty if `path` is no file.
  [[nodiscard]] std::string cat(const std::string& path) const;

  /// Throws kExists if `path` is a file.
  void mkdirs(const std::string& path) const;
  /// Creates an empty file. What exists is left alone, or without `exist_ok` throws kExists.
  void touch(const std::string& path, bool exist_ok = true) const;
  /// Deletes a file, or a directory with all that it holds. A missing one is fine.
  void remove(const std::string& path) const;
  /// `target` is the new name, never a directory to move into. Throws kNotFound or kExists.
  void mv(const std::string& source, const std::string& target,
          const MoveOptions& options = {}) const;
  /// Like `mv`, but a file may replace an existing file.
  void rename(const std::string& source, const std::string& target) const;

  /// These copy a directory's children into the target, or a file to the target, or into it if it
  /// is a directory. They throw kNotFound or kExists before anything is copied.
  void upload(const std::string& local_path, const std::string& path,
              const CopyOptions& options = {}) const;
  void download(const std::string& path, const std::string& local_path,
                const CopyOptions& options = {}) const;
  /// Copies the directory itself into `dest_dir`, which it creates.
  void upload_dir(const std::string& local_dir, const std::string& dest_dir,
                  const CopyOptions& options = {}) const;
  /// False for the local disk.
  [[nodiscard]] bool need_upload_download() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace convoy
