#include "launch/options/command_line.h"

#include "base/error.h"

namespace convoy::launch {

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lower_case(trim(text));
  for (const char* yes : {"1", "true", "t", "yes", "y", "on"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"0", "false", "f", "no", "n", "off"}) {
    if (word == no) return false;
  }
  return std::nullopt;
}

CommandLine split_command_line(std::span<const std::string> words, FlagsStand where,
                               const std::function<Flag::Kind(const GivenFlag&)>& kind_of) {
  CommandLine line;
  auto next = words.begin();
  while (next != words.end()) {
    const std::string& word = *next++;
    if (word.size() < 2 || word[0] != '-') {
      line.positional.push_back(word);
      if (where == FlagsStand::kFirst) break;
      continue;
    }
    if (word == "--") break;

    const bool is_long = word[1] == '-';
    if (!is_long && word.size() > 2 && std::isalpha(static_cast<unsigned char>(word[2])) != 0)
      fail_invalid("there is no flag ", word, ". Did you mean -", word, '?');
    const std::size_t name_end = is_long ? std::min(word.find('='), word.size()) : 2;
    GivenFlag& flag = line.flags.emplace_back(GivenFlag{word.substr(0, name_end), {}});
    const Flag::Kind kind = kind_of(flag);
    const bool more = next != words.end();
    if (name_end < word.size()) {
      flag.value = word.substr(word[name_end] == '=' ? name_end + 1 : name_end);
    } else if (kind == Flag::Kind::kValue || kind == Flag::Kind::kIdle) {
      if (!more || next->starts_with("--")) fail_invalid(flag.typed, " needs a value");
      flag.value = *next++;
    } else if (more && ((kind == Flag::Kind::kPaddleSwitch && parse_boolean(*next)) ||
                        (kind == Flag::Kind::kOptionalAddress && looks_like_an_address(*next)))) {
      flag.value = *next++;
    }
  }
  line.positional.insert(line.positional.end(), next, words.end());
  return line;
}

}  // namespace convoy::launch
