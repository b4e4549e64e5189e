#include "cli/arguments.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/fd.h"
#include "base/system.h"
#include "launch/options/command_line.h"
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
  using Kind = launch::Flag::Kind;
  const auto name_of = [](const launch::GivenFlag& flag) {
    return flag.typed == "-h" ? "help" : replace_all(flag.spelling(), "_", "-");
  };
  const auto kind_of = [&](const launch::GivenFlag& flag) {
    const std::string name = name_of(flag);
    if (std::ranges::count(known, name + '=') != 0) return Kind::kValue;
    if (name != "help" && std::ranges::count(known, name) == 0)
      refuse_flag(command, flag.typed, name, known);
    return Kind::kSwitch;
  };
  launch::CommandLine line = split_command_line(words, launch::FlagsStand::kAnywhere, kind_of);
  for (const launch::GivenFlag& flag : line.flags) {
    if (flag.value && kind_of(flag) == Kind::kSwitch) fail_invalid(flag.typed, " takes no value");
    flags_[name_of(flag)] = flag.value.value_or("");
  }
  positional = std::move(line.positional);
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
