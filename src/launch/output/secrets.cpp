#include "launch/output/secrets.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace convoy::launch {

namespace {

bool is_secret_name(const std::string& name) {
  static constexpr std::array kEndings{"TOKEN",    "SECRET",     "PASS",       "PASSWD",
                                       "PASSWORD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS",
                                       "KEY",      "UGI"};
  const std::vector<std::string> words = split(upper_case(name), '_');
  if (words.empty() || words.back() == "FILE" || words.back() == "PATH") return false;
  return std::ranges::any_of(words, [](const std::string& word) {
    return std::ranges::any_of(kEndings,
                               [&](const char* ending) { return word.ends_with(ending); });
  });
}

/// Of "scheme://user:password@host".
std::string password_in_url(const std::string& value) {
  const std::size_t scheme = value.find("://");
  const std::size_t colon = scheme == std::string::npos ? scheme : value.find(':', scheme + 3);
  const std::size_t at = value.rfind('@');
  return at != std::string::npos && colon < at ? value.substr(colon + 1, at - colon - 1) : "";
}

}  // namespace

Secrets::Secrets(const Environment& environment, const StoreSpec& store)
    : values_{store.token, store.password} {
  for (const auto& [name, value] : environment) {
    // Line by line, since a report may hold only the last lines of a key.
    if (is_secret_name(name)) std::ranges::copy(split(value, '\n'), std::back_inserter(values_));
    values_.push_back(password_in_url(value));
  }
  std::erase_if(values_, [](const std::string& value) { return value.size() < 6; });
  // As `shell_quote` would write them, too.
  for (std::size_t i = 0, count = values_.size(); i < count; ++i) {
    values_.push_back(replace_all(values_[i], "'", R"('\'')"));
  }
  // The longest first, so that one secret inside another leaves nothing of it.
  std::ranges::sort(values_, std::greater(), &std::string::size);
}

std::string Secrets::hide(std::string text) const {
  for (const auto& value : values_) text = replace_all(std::move(text), value, "[secret]");
  return text;
}

}  // namespace convoy::launch
