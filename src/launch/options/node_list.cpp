#include "launch/options/node_list.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace convoy::launch {
namespace {

constexpr std::size_t kMaxNameBytes = 253;
constexpr std::size_t kMaxDigits = 9;

void check_count(std::size_t count) {
  if (count > kMaxListedNodes) fail_invalid("the node list has over ", kMaxListedNodes, " nodes");
}

std::int64_t number_in(const std::string& digits) {
  if (digits.empty() || digits.size() > kMaxDigits ||
      digits.find_first_not_of("0123456789") != std::string::npos) {
    fail_invalid("'", digits, "' in a node list is no number");
  }
  return parse_integer(digits).value_or(0);
}

/// The numbers of "08-10,15", with their leading zeros.
std::vector<std::string> expand_ranges(std::string_view ranges) {
  std::vector<std::string> numbers;
  for (const auto& range : split(ranges, ',')) {
    const std::string first = range.substr(0, range.find('-'));
    const std::int64_t low = number_in(first);
    const std::int64_t high = number_in(range.substr(range.find('-') + 1));
    if (high < low) fail_invalid("the range ", range, " in a node list runs backwards");
    check_count(numbers.size() + static_cast<std::size_t>(high - low + 1));
    for (std::int64_t value = low; value <= high; ++value) {
      const std::string digits = concat(value);
      numbers.push_back(std::string(first.size() - std::min(first.size(), digits.size()), '0') +
                        digits);
    }
  }
  if (numbers.empty()) fail_invalid("a node list has empty brackets");
  return numbers;
}

/// Takes from `rest` a run of plain characters or one pair of brackets.
std::vector<std::string> take_piece(std::string_view& rest) {
  if (rest[0] == '[') {
    const std::size_t close = rest.find(']');
    if (close == std::string_view::npos) fail_invalid("a node list has a '[' without a ']'");
    const std::string_view ranges = rest.substr(1, close - 1);
    rest.remove_prefix(close + 1);
    return expand_ranges(ranges);
  }
  const std::string_view plain = rest.substr(0, rest.find_first_of("[,"));
  rest.remove_prefix(plain.size());
  const bool is_name = std::ranges::all_of(trim(plain), [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == ':';
  });
  if (!is_name) fail_invalid("'", plain, "' in a node list is no host name");
  return {std::string(trim(plain))};
}

}  // namespace

std::vector<std::string> expand_node_list(std::string_view list) {
  std::vector<std::string> nodes;
  std::string_view rest = trim(list);
  while (true) {
    std::vector<std::string> names{""};
    while (!rest.empty() && rest[0] != ',') {
      const std::vector<std::string> endings = take_piece(rest);
      check_count(nodes.size() + names.size() * endings.size());
      std::vector<std::string> longer;
      for (const auto& name : names) {
        for (const auto& ending : endings) {
          if (name.size() + ending.size() > kMaxNameBytes)
            fail_invalid("a node's name is too long");
          longer.push_back(name + ending);
        }
      }
      names = std::move(longer);
    }
    if (names[0].empty()) fail_invalid("a node list has an empty entry");
    nodes.insert(nodes.end(), names.begin(), names.end());
    if (rest.empty()) return nodes;
    rest.remove_prefix(1);
  }
}

}  // namespace convoy::launch
