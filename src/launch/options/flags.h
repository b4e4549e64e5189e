#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace convoy::launch {

struct Flag {
  enum class Kind : std::uint8_t {
    kValue,
    kSwitch,           ///< Takes no separate value, as in torchrun.
    kPaddleSwitch,     ///< May be followed by true or false, as in Paddle.
    kOptionalAddress,  ///< Takes the next word if that looks like an address.
    kRefused,          ///< `help` says why.
    kIdle,             ///< Accepted with a value, but has no effect; `help` says why.
  };
  std::string_view names;  ///< Separated by spaces; the first is the main one. "m" is -m.
  Kind kind;
  std::string_view variables;  ///< Separated by spaces; the first that is set wins.
  std::string_view group;      ///< Empty: left out of the short help.
  std::string_view value_name;
  std::string_view help;

  [[nodiscard]] std::string name() const { return std::string(names.substr(0, names.find(' '))); }
};

std::span<const Flag> all_flags();

/// Finds a flag by its name, spelled with dashes or underscores, or by a prefix that matches only
/// one flag. Throws, with a suggestion, if there is no such flag.
const Flag& find_flag(std::string_view spelling, bool allow_prefix);

/// Whether a word is a port, a numeric host, localhost or HOST:PORT, and so no script.
bool looks_like_an_address(const std::string& word);

/// Every name of every flag that is not refused, as typed: "--nnodes", "-m".
std::vector<std::string> all_spellings();

}  // namespace convoy::launch
