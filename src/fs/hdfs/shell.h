#pragma once

#include "fs/hdfs/command.h"
#include "fs/retry.h"

namespace convoy::fs {

/// How Hadoop's complaints end. The second is about a path that leads through a file.
inline constexpr std::string_view kNoSuchFile = "': No such file or directory";
inline constexpr std::string_view kBelowFile = "(is not a directory)";

struct ShellCall {
  std::string operation;  ///< "ls" for `hadoop fs -ls`.
  std::vector<std::string> arguments;
  /// Complaints that the caller handles, by a piece of their text.
  std::vector<std::string_view> expected;
  Source* input = nullptr;
  std::function<bool(std::string_view)> output;
  int aborts = 0;  ///< Of its attempts so far.
};

/// The user's `hadoop fs`.
class Shell {
 public:
  explicit Shell(const Environment& environment);

  /// One start of the JVM. Returns true on success, and false if all its complaints were expected.
  /// Otherwise it throws a Fault.
  bool attempt(ShellCall& call, Duration patience) const;

 private:
  [[nodiscard]] std::string program() const;
  bool interpret(ShellCall& call, const Ending& ending) const;

  Environment environment_;
};

}  // namespace convoy::fs
