#include "cli/arguments.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/fd.h"
#include "base/system.h"
#include "report/text.h"

namespace convoy {
namespace {

[[noreturn]] void refuse_flag(const std::string& command, const std::string& word,
                              const std::string& name, const std::vector<std::string>& known) {
  const auto begins_so =
      std::ranges::find_if(known, [&](const std::string& flag) { return flag.starts_with(name); });
  const auto near = begins_so != known.end() ? std::optional(*begins_so) : closest(name, known);
  fail_invalid("convoy ", command, " has no flag ", word, ". ",
               near ? concat("Did you mean --", replace_all(*near, "=", ""), '?')
                    : concat("See `convoy ", command, " --help`"));
}

}  // namespace

int print(std::string_view text) { return write_all(STDOUT_FILENO, text) ? 0 : 1; }

void complain(const std::string& text) { notify(report::printable(text)); }

Arguments::Arguments(const std::string& command, std::span<const std::string> words,
                     const std::vector<std::string>& known) {
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--") {
      positional.insert(positional.end(), word + 1, words.end());
      return;
    }
    if (*word == "-h" || *word == "--help") {
      flags_["help"] = "";
      continue;
    }
    if (word->size() < 2 || !word->starts_with('-')) {
      positional.push_back(*word);
      continue;
    }
    const std::size_t equals = word->find('=');
    const bool is_long = word->starts_with("--");
    const std::string name = replace_all(word->substr(0, equals).substr(is_long ? 2 : 1), "_", "-");
    if (!is_long) refuse_flag(command, *word, name, known);
    if (std::ranges::count(known, name + '=') != 0) {
      if (equals == std::string::npos && word + 1 == words.end())
        fail_invalid("--", name, " needs a value");
      flags_[name] = equals == std::string::npos ? *++word : word->substr(equals + 1);
    } else if (equals == std::string::npos && std::ranges::count(known, name) != 0) {
      flags_[name] = "";
    } else {
      refuse_flag(command, *word, name, known);
    }
  }
}

std::optional<std::string> Arguments::text(const std::string& name) const {
  return has(name) ? std::optional(flags_.at(name)) : std::nullopt;
}

std::optional<std::int64_t> Arguments::integer(const std::string& name, std::int64_t low) const {
  if (!has(name)) return std::nullopt;
  const auto value = parse_integer(flags_.at(name));
  if (!value || *value < low) {
    fail_invalid("--", name, " must be a whole number from ", low, ", not '", flags_.at(name),
                 '\'');
  }
  return value;
}

}  // namespace convoy
