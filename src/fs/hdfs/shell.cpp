#include "fs/hdfs/shell.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/system.h"

namespace convoy::fs {
namespace {

constexpr int kAborted = 128 + SIGABRT;

bool mentions(std::string_view text, const std::vector<std::string_view>& pieces) {
  return std::ranges::any_of(
      pieces, [&](std::string_view piece) { return text.find(piece) != std::string_view::npos; });
}

/// Outages take too many forms to list, so any error not known to be permanent counts as transient.
bool will_last(std::string_view complaint) {
  return mentions(complaint,
                  {kNoSuchFile, kBelowFile, "Permission denied", "': File exists",
                   "': Is a directory", "not a directory", "is exceeded", "Invalid path name",
                   "not a valid DFS filename", "Incomplete HDFS URI", "No FileSystem for scheme",
                   "AccessControlException", "authentication is not enabled"});
}

}  // namespace

Shell::Shell(const Environment& environment) : environment_(environment) {
  // The JVM decodes its arguments and prints names by the locale.
  environment_["LC_ALL"] = "C.UTF-8";
}

std::string Shell::program() const {
  for (const char* variable : {"PADDLE_EDL_HDFS_HOME", "HADOOP_HOME"}) {
    if (const auto home = lookup(environment_, variable)) return join_path(*home, "bin/hadoop");
  }
  for (const std::string& folder : split(lookup(environment_, "PATH").value_or(""), ':')) {
    std::string path = join_path(folder, "hadoop");
    if (::access(path.c_str(), X_OK) == 0) return path;
  }
  throw Fault(false, "there is no `hadoop` on PATH. Set HADOOP_HOME, or use webhdfs://");
}

bool Shell::attempt(ShellCall& call, Duration patience) const {
  Command command{{program(), "fs"}, environment_, call.input, call.output};
  std::vector<std::string>& arguments = command.arguments;
  if (const auto name = lookup(environment_, "PADDLE_EDL_HDFS_NAME")) {
    arguments.push_back("-Dfs.default.name=" + *name);
  }
  const auto ugi = lookup(environment_, "PADDLE_EDL_HDFS_UGI");
  if (ugi) arguments.push_back("-Dhadoop.job.ugi=" + *ugi);
  arguments.push_back('-' + call.operation);
  arguments.insert(arguments.end(), call.arguments.begin(), call.arguments.end());
  try {
    return interpret(call, run_command(command, patience));
  } catch (const Fault& fault) {
    // The UGI is USER,PASSWORD.
    const std::string password = ugi ? ugi->substr(ugi->find(',') + 1) : "";
    if (password.empty() || password == ugi) throw;
    throw Fault(fault.may_pass, replace_all(fault.what(), password, "***"), fault.silence);
  }
}

bool Shell::interpret(ShellCall& call, const Ending& ending) const {
  const int code = shell_exit_code(ending.wait_status);
  if (code == 0) return true;
  // One crash of the JVM can be bad luck. Each may dump a core, so a second ends it.
  if (code == kAborted) {
    throw Fault(++call.aborts < 2, concat(program(), " aborted (exit code ", kAborted, ')'));
  }

  // FsShell begins an error with the operation's name, and a usage error with a dash before that.
  const std::vector<std::string> lines = split(ending.errors, '\n');
  const std::string lead = call.operation + ": ";
  bool has_complained = false;
  for (const std::string& line : lines) {
    if (line.starts_with('-' + lead)) throw Fault(mentions(line, {"UnknownHost"}), line);
    if (!line.starts_with(lead)) continue;
    if (!mentions(line, call.expected)) throw Fault(!will_last(line), line);
    has_complained = true;
  }
  if (has_complained && code == 1) return false;

  // It never reached HDFS, as without Java, unless a signal ended it.
  const auto last = std::find_if(lines.rbegin(), lines.rend(), [](const std::string& line) {
    return !line.empty() && !line.starts_with("at ") && !line.starts_with("... ");
  });
  throw Fault(code > 128, concat(program(), ' ', describe_exit(ending.wait_status),
                                 last == lines.rend() ? "" : ": " + *last));
}

}  // namespace convoy::fs
