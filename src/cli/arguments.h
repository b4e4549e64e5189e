#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace convoy {

/// Writes to stdout. Returns the exit code of a command that has no more to do.
int print(std::string_view text);

/// A line of Convoy's own on stderr.
void complain(const std::string& text);

/// The words of a small command: flags anywhere, as `--name value` or `--name=value`.
class Arguments {
 public:
  /// A name in `known` that ends in '=' takes a value. Throws, with a suggestion, on any other.
  Arguments(const std::string& command, std::span<const std::string> words,
            const std::vector<std::string>& known);

  [[nodiscard]] bool has(const std::string& name) const { return flags_.contains(name); }
  [[nodiscard]] std::optional<std::string> text(const std::string& name) const;
  [[nodiscard]] std::optional<std::int64_t> integer(const std::string& name,
                                                    std::int64_t low) const;

  std::vector<std::string> positional;

 private:
  std::map<std::string, std::string> flags_;
};

}  // namespace convoy
