#include "launch/output/secrets.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace convoy::launch {

Secrets::Secrets(const Environment& environment, const StoreSpec& store)
    : values_{store.token, store.password} {
  static constexpr std::array kSigns{"TOKEN", "SECRET", "PASSW", "CREDENTIAL",
                                     "_KEY",  "APIKEY", "_UGI"};
  for (const auto& [name, value] : environment) {
    const std::string upper = upper_case(name);
    const auto has = [&](const char* sign) { return upper.find(sign) != std::string::npos; };
    const bool names_a_file = upper.ends_with("_FILE") || upper.ends_with("_PATH");
    if (std::ranges::any_of(kSigns, has) && !names_a_file) values_.push_back(value);
  }
  std::erase_if(values_, [](const std::string& value) { return value.size() < 6; });
  // The longest first, so that one secret inside another leaves nothing of it.
  std::ranges::sort(values_, std::greater(), &std::string::size);
}

std::string Secrets::hide(std::string text) const {
  for (const auto& value : values_) text = replace_all(std::move(text), value, "[secret]");
  return text;
}

}  // namespace convoy::launch
