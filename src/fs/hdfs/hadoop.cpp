#include <algorithm>
#include <utility>

#include "base/error.h"
#include "fs/hdfs/hdfs.h"
#include "fs/hdfs/shell.h"
#include "fs/local.h"

namespace convoy::fs {
namespace {

// Well below the kernel's limit, which the environment shares.
constexpr std::size_t kArgumentBytes = std::size_t{96} << 10;

/// A row of `-ls` is: mode, replicas, owner, group, size, date, time, path. Owner and group can be
/// empty or hold spaces, so the row is read outwards from its date.
std::optional<Entry> parse_row(std::string_view row) {
  constexpr std::string_view kStamp = " 0000-00-00 00:00 ";
  if (!row.starts_with('d') && !row.starts_with('-')) return std::nullopt;
  const auto stamp = std::search(
      row.begin(), row.end(), kStamp.begin(), kStamp.end(),
      [](char c, char wanted) { return wanted == '0' ? c >= '0' && c <= '9' : c == wanted; });
  if (stamp == row.end()) return std::nullopt;
  const std::string_view before(row.begin(), stamp);
  const auto size = parse_integer(before.substr(before.rfind(' ') + 1));
  if (!size) return std::nullopt;
  const std::string_view path(stamp + kStamp.size(), row.end());
  const bool is_directory = row.starts_with('d');
  return Entry{has_scheme(path) ? parse_url(path).path : std::string(path), is_directory,
               is_directory ? 0 : static_cast<std::uint64_t>(*size)};
}

class HadoopStorage : public Storage {
 public:
  HadoopStorage(std::string name_node, const Environment& environment)
      : name_node_(std::move(name_node)),
        // Without the scheme, a Hadoop that has no configuration would use the local disk. Paddle's
        // variable may name a file system with another scheme.
        omits_scheme_(name_node_.empty() && lookup(environment, "PADDLE_EDL_HDFS_NAME")),
        timeout_(storage_timeout(environment)),
        shell_(environment) {}

  std::optional<Entry> stat(const std::string& path) override {
    std::vector<Entry> rows = ls("look at", {"-d"}, path, true);
    if (rows.empty()) return std::nullopt;
    rows[0].path = base_name(path);
    return rows[0];
  }

  std::vector<Entry> list(const std::string& path, bool recursive) override {
    std::vector<Entry> rows =
        ls("list", recursive ? std::vector<std::string>{"-R"} : std::vector<std::string>{}, path);
    if (rows.empty() || rows[0].path == normal_path(path)) return {};
    // The first row is a child, and shows how Hadoop spells the directory.
    const std::size_t prefix = rows[0].path.rfind('/') + 1;
    for (Entry& row : rows) row.path.erase(0, prefix);
    std::ranges::sort(rows, {}, &Entry::path);
    return rows;
  }

  bool read(const std::string& path, Range range, const Sink& sink) override {
    if (range.length == 0) return stat(path).has_value();
    Retry retry(failure("read", path), timeout_);
    const std::uint64_t first = range.offset;
    std::uint64_t to_skip = 0;  // `-cat` always starts at the beginning.
    ShellCall call{"cat", {pattern(path)}, {kNoSuchFile, kBelowFile}};
    call.output = [&](std::string_view bytes) {
      const std::size_t skipped = std::min<std::uint64_t>(to_skip, bytes.size());
      to_skip -= skipped;
      bytes = bytes.substr(skipped, range.length);
      if (bytes.empty()) return true;
      sink(bytes);
      range.offset += bytes.size();
      range.length -= bytes.size();
      retry.note_progress();
      return range.length > 0;
    };
    return retry.run([&] {
      to_skip = range.offset;
      const bool exists = shell_.attempt(call, timeout_);
      if (range.offset > first && (!exists || to_skip > 0)) {
        throw Fault(false, "it changed while it was read");
      }
      return exists;
    });
  }

  void write(const std::string& path, Source& source) override {
    // Hadoop makes the directories, fills PATH._COPYING_, and renames that.
    run(failure("write", path), {"put", {"-f", "-", pattern(path)}, {}, &source});
  }

  bool publish(const std::string& path, std::string_view bytes) override {
    // Concurrent writers would share PATH._COPYING_, and one could rename the other's bytes.
    const std::string temporary = join_path(parent_path(path), temporary_name());
    MemorySource source(bytes);
    run(failure("write", path), {"put", {"-f", "-", pattern(temporary)}, {}, &source});
    if (rename(failure("write", path), temporary, path)) return true;
    remove({temporary});
    if (const auto same = has_bytes(*this, path, bytes)) return *same;
    fail(ErrorKind::kSystem, failure("write", path), ": HDFS refused to rename a file to it");
  }

  void make_directories(const std::string& path) override {
    run(failure("make the directory", path), {"mkdir", {"-p", pattern(path)}});
  }

  void move(const std::string& from, const std::string& to) override {
    // An attempt whose reply was lost may have moved it.
    if (rename(failure("move", from), from, to) || (!stat(from) && stat(to))) return;
    fail(ErrorKind::kSystem, failure("move", from), ": HDFS refused to rename it to ", to);
  }

  void remove(const std::vector<std::string>& paths) override {
    run_on_all(paths, {"rm", {"-r", "-f", "-skipTrash"}, {kBelowFile}});
  }

  void remove_if_empty(const std::vector<std::string>& directories) override {
    run_on_all(directories, {"rmdir",
                             {"--ignore-fail-on-non-empty"},
                             {kNoSuchFile, kBelowFile, "': Is not a directory", "is non empty"}});
  }

 private:
  [[nodiscard]] std::string failure(std::string_view verb, const std::string& path) const {
    return concat("cannot ", verb, " hdfs:", path.starts_with('/') ? "//" : "", name_node_, path);
  }

  /// Hadoop takes every path as a glob.
  [[nodiscard]] std::string pattern(const std::string& path) const {
    if (path.find_first_of(":\r\n") != std::string::npos) {
      fail_invalid(failure("use", path), ": a name for Hadoop cannot hold ':' or a line break");
    }
    // "./" keeps a name from being read as an option.
    std::string text = !path.starts_with('/') ? "./" : omits_scheme_ ? "" : "hdfs://" + name_node_;
    for (const char c : normal_path(path)) {
      if (std::string_view("\\*?[]{}").find(c) != std::string_view::npos) text += '\\';
      text += c;
    }
    return text;
  }

  bool run(const std::string& failure, ShellCall call) {
    return Retry(failure, timeout_).run([&] { return shell_.attempt(call, timeout_); });
  }

  void run_on_all(const std::vector<std::string>& paths, const ShellCall& without_paths) {
    for (std::size_t next = 0; next < paths.size();) {
      const std::string& first = paths[next];
      ShellCall call = without_paths;
      for (std::size_t bytes = 0; next < paths.size() && bytes < kArgumentBytes; ++next) {
        bytes += call.arguments.emplace_back(pattern(paths[next])).size() + 1 + sizeof(char*);
      }
      run(failure("delete", first), std::move(call));
    }
  }

  /// Returns false if `from` is missing or `to` exists. A lost race is an "Input/output error".
  bool rename(const std::string& failure, const std::string& from, const std::string& to) {
    return run(failure, {"mv",
                         {pattern(from), pattern(to)},
                         {kNoSuchFile, "': File exists", "': Input/output error"}});
  }

  std::vector<Entry> ls(std::string_view verb, std::vector<std::string> arguments,
                        const std::string& path, bool needs_row = false) {
    std::vector<Entry> rows;
    std::string line;
    arguments.push_back(pattern(path));
    ShellCall call{"ls", std::move(arguments), {kNoSuchFile, kBelowFile}};
    call.output = [&](std::string_view bytes) {
      for (const char c : bytes) {
        if (c != '\n') {
          line += c;
        } else if (auto row = parse_row(std::exchange(line, {}))) {
          rows.push_back(std::move(*row));
        }
      }
      return true;
    };
    Retry(failure(verb, path), timeout_).run([&] {
      rows.clear();
      line.clear();
      const bool exists = shell_.attempt(call, timeout_);
      if (!exists && !rows.empty()) throw Fault(true, "it changed while it was listed");
      if (exists && needs_row && rows.empty()) throw Fault(false, "hadoop printed no row for it");
    });
    return rows;
  }

  std::string name_node_;
  bool omits_scheme_;
  Duration timeout_;
  Shell shell_;
};

}  // namespace

std::shared_ptr<Storage> hadoop_storage(const std::string& name_node,
                                        const Environment& environment) {
  if (name_node.find('@') != std::string::npos) {
    fail_invalid("an hdfs:// URL takes no user or password. Set HADOOP_USER_NAME");
  }
  return std::make_shared<HadoopStorage>(name_node, environment);
}

}  // namespace convoy::fs
