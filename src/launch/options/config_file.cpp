#include "launch/options/config_file.h"

#include <nlohmann/json.hpp>

#define TOML_HEADER_ONLY 1
#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include "base/text_file.h"
#include "base/toml_keys.h"

namespace convoy::launch {
namespace {

/// The value as it would stand on the command line.
std::string as_text(const toml::node& node, const std::string& origin, bool in_list = false) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return concat(number->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  if (const auto* real = node.as_floating_point()) return nlohmann::json(real->get()).dump();
  const auto* list = node.as_array();
  if (list == nullptr || in_list) {
    fail_invalid(origin, " must be a string, a number, true, false or a list of those");
  }
  std::vector<std::string> items;
  for (const toml::node& item : *list) items.push_back(as_text(item, origin, true));
  return join(items, ",");
}

}  // namespace

void read_config_file(const std::string& path, Settings& settings) {
  const std::string text = read_text_file(path, "config file");
  toml::table table;
  try {
    check_toml_key_depth(text);
    table = toml::parse(text);
  } catch (const Error& error) {
    fail_invalid(path, ' ', error.what());
  } catch (const toml::parse_error& error) {
    fail_invalid(path, " line ", error.source().begin.line, " is not TOML: ", error.description());
  }
  std::map<const Flag*, std::string> seen;
  for (const auto& [key, node] : table) {
    const std::string place = concat(path, " line ", key.source().begin.line);
    const Flag& flag = *Setting{std::string(key.str()), place}.parsed(
        [](const std::string& name) { return &find_flag(name, false); });
    const std::string origin = concat(place, ": ", key.str());
    if (flag.name() == "config") fail_invalid(origin, ": one config file cannot name another");
    if (const auto [first, is_new] = seen.emplace(&flag, origin); !is_new) {
      fail_invalid(origin, " and ", first->second, " set the same flag");
    }
    settings.set(flag, {as_text(node, origin), origin, Setting::Source::kConfigFile});
  }
}

std::string read_tuner_mode(const std::string& path) {
  try {
    return nlohmann::json::parse(read_text_file(path, "auto-parallel config"))
        .value("tuner_run_mode", "tuner_and_run");
  } catch (const nlohmann::json::exception& error) {
    fail_invalid(path, " must be a JSON object whose tuner_run_mode is a string: ", error.what());
  }
}

}  // namespace convoy::launch
