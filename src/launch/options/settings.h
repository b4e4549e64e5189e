#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/environment.h"
#include "base/error.h"
#include "launch/options/command_line.h"
#include "net/address.h"

namespace convoy::launch {

/// A flag's value, and where it came from. A value that cannot be read throws, naming the origin.
struct Setting {
  enum class Source : std::uint8_t { kConfigFile, kEnvironment, kCommandLine };  // Weakest first.

  std::string text;
  std::string origin;  ///< "--nnodes", "PET_NNODES", "job.toml line 3: nnodes".
  Source source = Source::kCommandLine;

  [[nodiscard]] int integer(int low, int high) const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] Duration seconds() const;
  [[nodiscard]] net::Endpoint endpoint(std::optional<int> default_port) const;
  /// The value in lower case, which must be one of `choices`.
  [[nodiscard]] std::string one_of(const std::vector<std::string>& choices) const;
  /// The same setting with a part of its value.
  [[nodiscard]] Setting with(std::string part) const { return {std::move(part), origin, source}; }

  /// Runs a parser on the text, and gives its error the origin.
  template <typename Parser>
  auto parsed(const Parser& parse) const {
    try {
      return parse(text);
    } catch (const Error& error) {
      fail_invalid(origin, ": ", error.what());
    }
  }

  template <typename... Parts>
  [[noreturn]] void reject(const Parts&... expected) const {
    fail_invalid(origin, " must be ", expected..., ", not '", text, '\'');
  }
};

/// All flags' values, by their main names.
class Settings {
 public:
  /// Keeps the value unless a stronger source has given one.
  void set(const Flag& flag, Setting setting);

  /// Drops each flag in `losers` that comes from a weaker source than some flag in `winners`.
  void overrule(const std::vector<std::string>& winners, const std::vector<std::string>& losers);

  /// Null if the flag has no value, or an empty one.
  [[nodiscard]] const Setting* find(const std::string& name) const;
  /// Null unless the flag's value is empty, as from --ips="$UNSET".
  [[nodiscard]] const Setting* find_empty(const std::string& name) const;
  /// Among flags with the same meaning, returns the one from the strongest source. On a tie, the
  /// first in `names` wins.
  [[nodiscard]] const Setting* strongest(const std::vector<std::string>& names) const;
  [[nodiscard]] bool is_on(const std::string& name) const;
  [[nodiscard]] std::string text(const std::string& name, const std::string& fallback = "") const;

  /// The words from the first non-flag word onwards.
  std::vector<std::string> positional;

 private:
  std::map<std::string, Setting> values_;
};

/// Reads the command line, then the environment, then the file that --config names.
Settings read_settings(std::span<const std::string> words, const Environment& environment,
                       FlagsStand where = FlagsStand::kFirst);

}  // namespace convoy::launch
